#include "platform/local_ranks.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <random>

#include "check.h"

using namespace vramgov;

namespace {

std::string fresh_name() {
  static int count = 0;
  return "test-" + std::to_string(getpid()) + "-" + std::to_string(++count);
}

std::vector<LocalRanks> joined(int size, double patience_seconds = 60) {
  const std::string name = fresh_name();
  std::vector<LocalRanks> all;
  all.reserve(size);
  for (int rank = 0; rank < size; ++rank) all.emplace_back(name, rank, size, patience_seconds);
  for (LocalRanks& one : all) CHECK(one.call());
  for (LocalRanks& one : all) one.answer();
  return all;
}

std::vector<std::byte> bytes_from(unsigned seed, std::size_t size) {
  std::mt19937 random(seed);
  std::vector<std::byte> bytes(size);
  for (std::byte& one : bytes) one = static_cast<std::byte>(random());
  return bytes;
}

bool fails_to_meet(LocalRanks& rank, std::string_view cause) {
  std::array<std::int64_t, 2> table{};
  return check::throws<Error>([&] { rank.exchange(std::array<std::int64_t, 2>{}, table); }, cause);
}

}  // namespace

TEST(every_rank_gets_what_was_meant_for_it_at_any_size) {
  for (int size = 1; size <= 5; ++size) {
    std::vector<LocalRanks> all = joined(size);
    const auto take_part = [&](int rank) {
      for (const std::size_t length : {0, 1, 32767, 32768, 32769, 1'000'000}) {
        std::vector<std::int64_t> said(size);
        std::vector<std::int64_t> table(size);
        for (int other = 0; other < size; ++other) said[other] = 10 * rank + other;
        all[rank].exchange(said, table);
        for (int other = 0; other < size; ++other) CHECK(table[other] == 10 * other + rank);
        for (int step = 1; step < size; ++step) {
          const int source = (rank + size - step) % size;
          std::vector<std::byte> taken(length);
          all[rank].trade(bytes_from(10 * rank + step, length), (rank + step) % size, taken,
                          source);
          CHECK(taken == bytes_from(10 * source + step, length));
        }
      }
    };
    std::vector<std::future<void>> running;
    running.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      running.push_back(std::async(std::launch::async, take_part, rank));
    }
    for (auto& one : running) one.get();
  }
}

TEST(a_rank_elsewhere_is_not_reached) {
  LocalRanks first(fresh_name(), 0, 2, 60);
  LocalRanks second(fresh_name(), 1, 2, 60);
  CHECK(first.call() && !second.call());
}

TEST(silence_ends_the_wait_and_all_later_ones) {
  std::vector<LocalRanks> all = joined(2, 0.01);
  CHECK(fails_to_meet(all[0], "timeout"));
  CHECK(fails_to_meet(all[1], "gone"));
  CHECK(fails_to_meet(all[0], "gone"));
}

TEST(data_is_never_taken_for_words) {
  std::vector<LocalRanks> all = joined(2);
  all[0].trade(bytes_from(0, sizeof(std::int64_t)), 1, {}, 1);
  CHECK(fails_to_meet(all[1], "something else"));
}

TEST(a_forked_child_neither_hangs_up_nor_keeps_the_line_open) {
  std::vector<LocalRanks> all = joined(2);
  std::array<int, 2> ends{};
  CHECK(pipe(ends.data()) == 0);
  const pid_t child = fork();
  if (child == 0) {
    all[1].hang_up();
    close(ends[1]);
    pause();
    _exit(0);
  }
  close(ends[1]);
  char nothing = 0;
  const bool has_hung_up = read(ends[0], &nothing, 1) == 0;
  const bool was_cut = check::throws<Error>([&] { all[1].trade(bytes_from(0, 1), 0, {}, 0); }, "");
  all[0].hang_up();
  const bool is_cut = fails_to_meet(all[1], "gone");
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  close(ends[0]);
  CHECK(has_hung_up && !was_cut && is_cut);
}
