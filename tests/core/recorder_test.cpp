#include "journal/recorder.h"

#include <random>

#include "check.h"
#include "fake_root.h"
#include "journal/reader.h"
#include "os/process_list.h"

using namespace vramgov;
using namespace vramgov::journal;

namespace {

bool says(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

struct Scene {
  int micro_batch = 8;
  Bytes room_bytes = kGiB;
  Bytes budget_bytes = kUnlimited;
  int samples = 32;
  int retries = 0;
  int policy = 0;
  int plan = 0;
};

// The cause of the second step's micro-batch, and how many events it gave.
std::pair<std::string_view, std::size_t> cause_of(const Scene& before, const Scene& after) {
  ChangeExplainer explainer;
  Step step;
  std::size_t events = 0;
  for (const Scene& scene : {before, after}) {
    step = {};
    step.samples = scene.samples;
    step.micro_batch = scene.micro_batch;
    step.pieces = scene.samples / scene.micro_batch;
    step.retries = scene.retries;
    step.plan = scene.plan;
    step.peak_bytes = 100 * kMiB * scene.micro_batch;
    step.levels.budget_bytes = scene.budget_bytes;
    events = explainer.tell(step, {scene.room_bytes, 1, false, scene.policy}).size();
  }
  return {step.cause, events};
}

Recipient recipient_in(const FakeRoot& run) {
  const std::string start = read(run.path(), {10, 10}).at(0).start;
  Members members(start);
  while (members.next() && members.key() != "address") {
  }
  return {std::string(members.value()), host_name(), own_uid()};
}

void end_step(Recorder& recorder) {
  const std::array pieces = {4};
  StepSummary outcome;
  outcome.pieces = pieces;
  recorder.end_step(outcome, {}, {});
}

}  // namespace

TEST(each_change_of_the_micro_batch_has_its_cause) {
  using Told = std::pair<std::string_view, std::size_t>;
  CHECK(cause_of({}, {.room_bytes = kGiB / 2}) == Told("", 0));
  CHECK(cause_of({}, {4, kGiB / 2}) == Told("neighbours", 1));
  CHECK(cause_of({4, kGiB / 2}, {}) == Told("neighbours", 1));
  CHECK(cause_of({}, {4, kGiB / 2, kGiB / 2}) == Told("budget", 2));
  CHECK(cause_of({}, {.micro_batch = 4, .retries = 1}) == Told("retry", 1));
  CHECK(cause_of({}, {.micro_batch = 4, .policy = 1}) == Told("policy", 1));
  CHECK(cause_of({}, {.micro_batch = 16, .plan = 1}) == Told("plan", 1));
  CHECK(cause_of({}, {16}) == Told("measured", 1));
  // Memory that is far from scarce, and a last short batch, are no news.
  CHECK(cause_of({8, 20 * kGiB}, {.micro_batch = 5, .room_bytes = 15 * kGiB, .samples = 10}) ==
        Told("batch", 0));
  CHECK(cause_of({32}, {.micro_batch = 7, .samples = 7}) == Told("batch", 0));
}

TEST(no_run_of_changes_leaves_the_programs_policy) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto number = [&]() -> std::int64_t {
    return random() % 9 ? 1 + random() % 20 : kUnlimited;
  };
  for (int round = 0; round < 300; ++round) {
    Bounds bounds = {{1 + static_cast<int>(random() % 5), {}, {}, 0.01}, 5, 15};
    if (random() % 2) bounds.policy.max_micro_batch = bounds.policy.min_micro_batch + random() % 9;
    if (random() % 2) bounds.policy.keep_free_bytes = 10;
    const Settings own = settings_of(10, bounds.policy);
    Settings now = own;
    for (int turn = 0; turn < 30; ++turn) {
      Change asked;
      for (auto& value : asked) value = random() % 2 ? std::optional(number()) : std::nullopt;
      if (check::throws<InvalidInput>([&] { validate(asked); }, "")) continue;
      const Change granted = clamp(asked, now, bounds);
      CHECK(clamp(granted, now, bounds) == granted);
      for (std::size_t i = 0; i < kSettings; ++i) CHECK(!granted.at(i) == !asked.at(i));
      now = changed(now, granted);
      CHECK(now[kBudget] >= 5 && now[kBudget] <= 15);
      CHECK(own[kMinMicroBatch] <= now[kMinMicroBatch] &&
            now[kMinMicroBatch] <= now[kMaxMicroBatch]);
      CHECK(now[kMaxMicroBatch] <= own[kMaxMicroBatch]);
      CHECK(now[kKeepFree] >= own[kKeepFree] && now[kMaxWait] <= own[kMaxWait]);
      CHECK(settings_of(now[kBudget], policy_of(now)) == now);
    }
  }
}

TEST(a_change_is_clamped_journalled_and_taken_back_if_nothing_fits) {
  const FakeRoot run;
  Recorder recorder({{}, kGiB, kUnlimited}, [] { return 8 * kGiB; });
  recorder.open(run.path(), 3, {});
  const Recipient job = recipient_in(run);
  CHECK(!recorder.begin_step(0));
  CHECK(ask(job, {kUnlimited})[kBudget] == 8 * kGiB);
  CHECK(recorder.begin_step(0) && says(recorder.take_news().at(0).text, "clamped: none"));
  CHECK(recorder.begin_step(0) && recorder.take_change().value_or(Settings{})[kBudget] == 8 * kGiB);
  end_step(recorder);
  CHECK(!recorder.take_back());

  CHECK(ask(job, {kMiB})[kBudget] == kGiB && recorder.take_change() && recorder.take_back());
  CHECK(recorder.take_change().value_or(Settings{})[kBudget] == 8 * kGiB && !recorder.take_back());
  recorder.close();
  const Track track = read(run.path(), {10, 10}).at(0);
  CHECK(track.name == "rank3" && track.has_ended && track.events.size() == 5);
  CHECK(
      says(track.events[2], R"("asked":{"budget_bytes":1048576},"granted":{"budget_bytes":10737)"));
  CHECK(check::throws<Error>([&] { ask(job, {kGiB}); }, "Cannot reach"));
}

TEST(a_change_needs_the_owner_and_the_machine) {
  CHECK(check::throws<Error>([] { ask({"set/none", "", own_uid() + 1}, {kGiB}); }, "its owner"));
  CHECK(check::throws<Error>([] { ask({"set/none", "node7", own_uid()}, {kGiB}); }, "on node7"));
  CHECK(check::throws<InvalidInput>([] { validate(Change{}); }, "Nothing to change"));
  CHECK(check::throws<InvalidInput>([] { validate(Change{{{}, 8, 4}}); }, "is below"));
}

TEST(names_leave_out_folders_and_arguments) {
  CHECK(short_name({"/a/python3", "-X", "dev", "-u", "b/train.py", "--key=1"}) ==
        "python3 train.py");
  CHECK(short_name({"python", "-c", "key = 1"}) == "python");
  CHECK(short_name({"/bin/server --key=a/b"}) == "server");
}
