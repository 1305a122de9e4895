#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <random>
#include <set>
#include <thread>

#include "check.h"
#include "fake_root.h"
#include "journal/digest.h"
#include "journal/reader.h"
#include "journal/writer.h"

using namespace vramgov;
using namespace vramgov::journal;

namespace {

constexpr Extent kAll = {100'000, 100'000};

Step step_of(std::int64_t number, std::optional<double> loss) {
  Step step;
  step.time = 1.7e9 + 0.01 * static_cast<double>(number);
  step.number = number;
  step.loss = loss;
  return step;
}

Bytes bytes_in(const Path& folder) {
  Bytes total_bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    total_bytes += entry.file_size();
  }
  return total_bytes;
}

std::vector<Point> losses_in(const FakeRoot& run) {
  return read(run.path(), kAll).at(0).curves.at("loss");
}

bool has_step(const std::vector<Point>& points, std::int64_t step) {
  return std::ranges::count(points, step, &Point::step) > 0;
}

}  // namespace

TEST(any_text_is_one_string_on_one_line) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    for (int left = random() % 12; left > 0; --left) {
      text += random() % 2 == 0 ? "\"\\\n},:{ "[random() % 8] : static_cast<char>(random());
    }
    const std::string line = line_of("note", 1, Fields().add("text", text).add("step", 7));
    CHECK(line.find('\n') == line.size() - 1);
    Members members(std::string_view(line).substr(0, line.size() - 1));
    std::string keys;
    while (members.next()) keys += members.key();
    CHECK(members.is_whole() && keys == "vkindtimetextstep" && members.number() == 7);
  }
  CHECK(Fields().add("t", "é€😀\xff\xed\xa0\x80").text() ==
        R"(,"t":"é€😀\ufffd\ufffd\ufffd\ufffd")");
}

TEST(no_part_of_a_line_passes_for_a_record) {
  std::string line = line_of("set", 5, Fields().add_json("asked", R"({"a":[1,{"b":"}"}]})"));
  line.pop_back();
  Digest digest(10, 10);
  for (std::size_t length = 0; length < line.size(); ++length) {
    CHECK(digest.add(line.substr(0, length)) == LineKind::kDamaged);
  }
  CHECK(digest.add(line + line) == LineKind::kDamaged);
  CHECK(digest.add(line + "\r") == LineKind::kEvent);
  CHECK(digest.add(R"({ "time": 1, "kind": "step", "loss": NaN, "v": 1 })") == LineKind::kStep);
  CHECK(digest.add(R"({"v":2,"kind":"step"})") == LineKind::kNewer);
}

TEST(mangled_lines_do_no_harm) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  Digest digest(50, 50);
  int steps = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string line = step_of(round, round).line();
    line.pop_back();
    for (int left = random() % 4; left > 0; --left) {
      line[random() % line.size()] = "\"\\{}[],:e-9 n"[random() % 13];
    }
    steps += digest.add(line) == LineKind::kStep ? 1 : 0;
  }
  CHECK(steps > 5000 && steps < 20'000);
  for (const Series& curve : digest.curves()) CHECK(curve.thinned().size() <= 50);
}

TEST(thinning_keeps_every_spike_dip_and_nan) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    Series series(1000);
    std::set<std::int64_t> odd;
    std::int64_t microseconds = 0;
    const std::int64_t steps = 20'000 + random() % 60'000;
    for (std::int64_t step = 0; step < steps; ++step) {
      microseconds += random() % 5000 == 0 ? 86'400'000'000 : 1 + random() % 2000;
      double value = static_cast<double>(random() % 1000) / 1000;
      if (step % (steps / 40) == 17) {
        value = std::array{5.0, -5.0, std::nan("")}.at(random() % 3);
        odd.insert(step);
      }
      series.add({microseconds, step, value});
    }
    const std::vector<Point> kept = series.thinned();
    CHECK(kept.size() <= 1000 && std::ranges::is_sorted(kept, {}, &Point::step));
    CHECK(kept.front().step == 0 && kept.back().step == steps - 1);
    for (const std::int64_t step : odd) CHECK(has_step(kept, step));
    const auto early = std::ranges::count_if(kept, [&](auto& it) { return it.step < steps / 2; });
    CHECK(std::abs(2 * early - std::ssize(kept)) < std::ssize(kept) / 4);
  }
}

TEST(level_stretches_keep_their_edges) {
  Series series(100);
  for (std::int64_t step = 0; step < 10'000; ++step)
    series.add({step, step, step == 777 ? 2. : 1.});
  std::vector<std::int64_t> steps;
  for (const Point& point : series.thinned()) steps.push_back(point.step);
  CHECK(steps == std::vector<std::int64_t>{0, 776, 777, 778, 9999});
}

TEST(a_long_run_stays_within_its_bound_and_keeps_its_spikes_and_events) {
  constexpr Bytes kBound = 512 * kKiB;
  const FakeRoot run;
  const Path track = journal_in(run.path()) / "rank0";
  std::filesystem::create_directories(track);
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  TrackFiles files(track, {}, kBound);
  for (std::int64_t step = 0; step < 20'000; ++step) {
    if (step % 7000 == 0) files = TrackFiles(track, Fields().add("pid", 1), kBound);
    files.append(step_of(step, step % 1500 == 3 ? 50 : 1 + random() % 100 / 100.0).line());
    if (step % 2000 == 0) files.append(line_of("split", step_of(step, 0).time, {}));
    if (step % 50 == 0) CHECK(bytes_in(track) <= kBound * 7 / 8);
  }
  const Track found = read(run.path(), kAll).at(0);
  const std::vector<Point>& losses = found.curves.at("loss");
  CHECK(found.events.size() == 10 && found.damaged_lines == 0);
  CHECK(std::ranges::count(losses, 50, &Point::value) == 14);
  CHECK(std::ranges::adjacent_find(losses, std::greater_equal{}, &Point::step) == losses.end());
  CHECK(std::ranges::count_if(losses, [](auto& it) { return it.step >= 19'000; }) > 990);

  const Track recent = read(run.path(), {1000, 10, 20 * kKiB}).at(0);
  CHECK(recent.step == found.step && recent.start == found.start && recent.damaged_lines == 0);
  CHECK(recent.curves.at("loss").front().step > 19'900);
}

TEST(a_kill_while_thinning_doubles_nothing) {
  const FakeRoot run;
  for (const int number : {1, 2, 3}) {
    run.write(part_path("/journal/a", number, number), step_of(number, number).line());
  }
  run.write("/journal/a/000001-000002.jsonl", step_of(1, 1).line() + step_of(2, 2).line());
  run.write("/journal/a/draft", step_of(1, 1).line());
  CHECK(losses_in(run).size() == 3);
  Writer(run.path(), "a", {}).close();
  CHECK(list_parts(run.path() + "/journal/a").replaced.empty() && losses_in(run).at(2).step == 3);
}

TEST(restarts_go_on_in_one_track_and_twins_get_their_own) {
  const FakeRoot run;
  for (int life = 0; life < 80; ++life) Writer(run.path(), "rank0", {}).add(step_of(life, life));
  CHECK(list_parts(run.path() + "/journal/rank0").parts.size() <= 32);
  for (int life = 0; life < 80; ++life) CHECK(has_step(losses_in(run), life));
  CHECK(read(run.path(), kAll).at(0).is_running == false);

  const Writer first(run.path(), "rank0", {}), twin(run.path(), "rank0", {});
  const std::vector<Track> tracks = read(run.path(), kAll);
  CHECK(tracks.size() == 2 && tracks[1].name == "rank0-2");
  CHECK(tracks[0].is_running == true && tracks[0].events.size() == 81);
}

TEST(a_reader_beside_the_writer_sees_each_step_once) {
  const FakeRoot run;
  Writer writer(run.path(), "a", {}, 128 * kKiB);
  std::atomic<bool> is_done = false;
  std::thread trainer([&] {
    for (int step = 0; step < 4000; ++step) {
      writer.add(step_of(step, step));
      if (step % 20 == 0) writer.flush();
    }
    is_done = true;
  });
  bool in_order = true;
  while (!is_done) {
    const std::vector<Point> seen = losses_in(run);
    in_order &= std::ranges::adjacent_find(seen, std::greater_equal{}, &Point::step) == seen.end();
  }
  trainer.join();
  writer.close();
  CHECK(in_order && losses_in(run).back().step == 3999);
}

TEST(a_late_loss_holds_its_step_back_and_nothing_else_waits) {
  const FakeRoot run;
  Writer writer(run.path(), "a", {});
  std::uint32_t slot = kNotYetWritten;
  Step late;
  late.time = wall_seconds();
  writer.add(late, &slot);
  constexpr int kSteps = Writer::kMostQueued + 10;
  for (int step = 1; step < kSteps; ++step) writer.add(step_of(step, 1));
  CHECK(writer.late_steps() == 1 && losses_in(run).empty());
  std::atomic_ref(slot).store(std::bit_cast<std::uint32_t>(2.5F));
  for (int patience = 0; patience < 20; ++patience) writer.flush();
  const Track track = read(run.path(), kAll).at(0);
  CHECK(track.curves.at("loss").front().value == 2.5);
  CHECK(track.events.back().find(R"("count":10})") != std::string::npos);
}

TEST(a_disk_that_takes_no_more_stops_the_journal_and_is_told_once) {
  const FakeRoot run;
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{4000, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  Writer writer(run.path(), "a", {});
  for (int step = 0; step < 100; ++step) writer.add(step_of(step, step));
  writer.flush();
  setrlimit(RLIMIT_FSIZE, &before);
  CHECK(writer.take_failure().value_or("").find("File too large") != std::string::npos);
  writer.add(step_of(100, 1));
  writer.close();
  const Track track = read(run.path(), kAll).at(0);
  CHECK(!writer.take_failure() && track.damaged_lines == 1 && has_step(losses_in(run), 5));
}

TEST(a_folder_that_cannot_be_used_is_named) {
  const FakeRoot run;
  run.write("/file", "");
  CHECK(check::throws<InvalidInput>([&] { Writer(run.path() + "/file", "a", {}); }, "/file"));
  CHECK(check::throws<InvalidInput>([&] { read(run.path() + "/none", kAll); }, "no folder"));
  CHECK(read(run.path(), kAll).empty());
}
