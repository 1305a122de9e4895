#include "journal/recorder.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace vramgov::journal {
namespace {

constexpr double kSampleSeconds = 1;
// The host may be so many steps ahead of the card before a loss goes unrecorded.
constexpr std::size_t kSlots = 256;
// If the program does not fetch its log lines, only the latest are kept.
constexpr std::size_t kMostNews = 64;

// A card holds what torch has reserved. The CPU's budget counts tensors, not the arena's cache.
Levels levels_of(Bytes tensor_bytes, Bytes spilled_bytes, const Usage& usage, const Room& room) {
  Bytes own_bytes = std::max<Bytes>(tensor_bytes - spilled_bytes, 0);
  if (room.overhead_bytes > 0) {
    own_bytes = std::max(own_bytes, usage.reserved_bytes - usage.spilled_bytes);
  }
  return {own_bytes + room.overhead_bytes, spilled_bytes, room.neighbour_bytes, room.budget_bytes,
          room.calm_bytes + room.overhead_bytes};
}

}  // namespace

Recorder::Recorder(const Bounds& bounds, std::function<Bytes()> limit_bytes)
    : bounds_(bounds),
      limit_bytes_(std::move(limit_bytes)),
      wanted_(settings_of(kUnlimited, bounds.policy)),
      in_force_(wanted_),
      proven_(wanted_) {}

void Recorder::open(const Path& run_dir, int rank, const Fields& identity, Bytes most_bytes) {
  auto listener = std::make_unique<Listener>();
  Fields who = Fields().add("source", "governor").add("rank", rank);
  who.add("address", listener->address()).merge(identity);
  writer_ = std::make_unique<Writer>(run_dir, "rank" + std::to_string(rank), who, most_bytes);
  listener_ = std::move(listener);
  listener_->start([this](const Change& asked) { return grant(asked); });
}

void Recorder::flush() {
  if (writer_) writer_->flush();
}

void Recorder::close() {
  listener_.reset();
  note({"end", "The governor closed."});
  if (writer_) writer_->close();
}

void Recorder::use_card(int index) { card_.emplace(index, kSlots); }

// Slots are used in turn, and the writer is done with them in the same order.
void Recorder::request_loss(Address loss, Address stream) {
  if (!writer_ || !card_ || writer_->late_steps() >= kSlots) return;
  std::uint32_t& slot = card_->slots()[claims_ % kSlots];
  std::atomic_ref(slot).store(kNotYetWritten);
  if (card_->request(slot, loss, stream)) claimed_ = &slot;
}

bool Recorder::begin_step(std::int64_t number) {
  step_ = number;
  began_time_ = wall_seconds();
  if (!since_seconds_) since_seconds_ = steady_seconds();
  claimed_ = nullptr;
  return has_news();
}

bool Recorder::end_step(const StepSummary& outcome, const Usage& usage, const Room& room) {
  const double now_seconds = steady_seconds();
  total_retries_ += outcome.retries;
  Step step = {
      .time = wall_seconds(),
      .number = step_,
      .loss = outcome.loss,
      .seconds = now_seconds - std::exchange(since_seconds_, now_seconds).value_or(now_seconds),
      .samples = std::reduce(outcome.pieces.begin(), outcome.pieces.end()),
      .pieces = static_cast<int>(outcome.pieces.size()),
      .micro_batch = outcome.pieces.empty() ? 0 : std::ranges::max(outcome.pieces),
      .cause = {},
      .retries = outcome.retries,
      .total_retries = total_retries_,
      .peak_bytes = outcome.peak_bytes,
      .levels = levels_of(outcome.peak_bytes, outcome.spilled_bytes, usage, room),
      .plan = saved_bytes_ ? plans_ : 0,
      .saved_bytes = saved_bytes_.value_or(0)};
  const Circumstances circumstances = {room.calm_bytes, outcome.elements_per_sample,
                                       outcome.is_trimmed, policies_};
  for (const Event& event : explainer_.tell(step, circumstances)) tell(event);
  std::uint32_t* const late_loss = outcome.loss ? nullptr : std::exchange(claimed_, nullptr);
  claims_ += late_loss != nullptr ? 1 : 0;
  if (writer_) writer_->add(step, late_loss);
  {
    const std::lock_guard guard(mutex_);
    proven_ = in_force_;
  }
  return has_news();
}

bool Recorder::wait(const Usage& usage, const Room& room) {
  if (const double now = steady_seconds(); writer_ && now - sampled_seconds_ >= kSampleSeconds) {
    sampled_seconds_ = now;
    const Levels levels = levels_of(usage.allocated_bytes, usage.spilled_bytes, usage, room);
    writer_->add("sample", levels.fields());
  }
  return has_news();
}

void Recorder::note(const Event& event, std::optional<std::int64_t> step) {
  if (!writer_) return;
  Fields fields = Fields().add("step", step.value_or(step_)).add("text", event.text);
  // These are known when a step ends, but hold for all of it.
  const bool is_of_step = event.kind == "split" || event.kind == "budget" || event.kind == "plan";
  writer_->add(event.kind, fields.merge(event.fields), is_of_step ? began_time_ : wall_seconds());
}

void Recorder::tell(const Event& event, bool is_warning) {
  note(event);
  const std::lock_guard guard(mutex_);
  if (news_.size() == kMostNews) news_.erase(news_.begin());
  news_.push_back({is_warning, "Step " + std::to_string(step_) + ": " + event.text});
  has_news_ = true;
}

int Recorder::set_plan(std::optional<Bytes> saved_bytes) {
  saved_bytes_ = saved_bytes;
  return saved_bytes ? ++plans_ : 0;
}

void Recorder::set_budget(Bytes budget_bytes) {
  const std::lock_guard guard(mutex_);
  wanted_[kBudget] = in_force_[kBudget] = proven_[kBudget] = budget_bytes;
}

bool Recorder::has_news() {
  if (const auto failure = writer_ ? writer_->take_failure() : std::nullopt) {
    const std::lock_guard guard(mutex_);
    news_.push_back({true, *failure});
    has_news_ = true;
  }
  return has_news_;
}

std::vector<News> Recorder::take_news() {
  has_news();
  const std::lock_guard guard(mutex_);
  has_news_ = wanted_ != in_force_;
  return std::exchange(news_, {});
}

Change Recorder::grant(const Change& asked) {
  Bounds bounds = bounds_;
  bounds.most_budget_bytes = std::min(bounds.most_budget_bytes, limit_bytes_());
  std::unique_lock guard(mutex_);
  const Change granted = clamp(asked, wanted_, bounds);
  wanted_ = changed(wanted_, granted);
  guard.unlock();
  tell({"set", "`vramgov set` gave " + describe(asked, granted) + ".",
        Fields().add_json("asked", json_of(asked)).add_json("granted", json_of(granted))});
  return granted;
}

std::optional<Settings> Recorder::take_change() {
  const std::lock_guard guard(mutex_);
  has_news_ = !news_.empty();
  if (wanted_ == in_force_) return std::nullopt;
  const auto is_the_same = [&](Setting setting) {
    return wanted_.at(setting) == in_force_.at(setting);
  };
  const bool to_or_from_min = (wanted_[kBudget] == 0) != (in_force_[kBudget] == 0);
  policies_ += to_or_from_min || !is_the_same(kMinMicroBatch) || !is_the_same(kMaxMicroBatch) ||
               !is_the_same(kKeepFree);
  return in_force_ = wanted_;
}

bool Recorder::take_back() {
  std::unique_lock guard(mutex_);
  if (!is_tighter(in_force_, proven_)) return false;
  Change back;
  for (std::size_t i = 0; i < kSettings; ++i) {
    if (in_force_.at(i) != proven_.at(i)) back.at(i) = proven_.at(i);
  }
  wanted_ = proven_;
  guard.unlock();
  tell({"unset",
        "Nothing fits what `vramgov set` gave, so the job goes back to " + describe({}, back) + ".",
        Fields().add_json("granted", json_of(back))},
       true);
  return true;
}

}  // namespace vramgov::journal
