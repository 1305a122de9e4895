#include "distributed/rank_links.h"

#include <netinet/in.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <future>
#include <random>
#include <thread>

#include "check.h"
#include "distributed/local_ranks.h"
#include "distributed/network_ranks.h"

using namespace vramgov;

namespace {

std::string fresh_name() {
  static int count = 0;
  return "test-" + std::to_string(getpid()) + "-" + std::to_string(++count);
}

enum class Way : std::uint8_t { kHost, kNetwork };
constexpr std::array kWays{Way::kHost, Way::kNetwork};

struct OnLoopback {
  explicit OnLoopback(int size) {
    setenv("GLOO_SOCKET_IFNAME", "lo", 1);
    for (int rank = 0; rank < size; ++rank)
      contacts.push_back(ranks.emplace_back(rank, size).contact());
  }

  std::vector<NetworkRanks> ranks;
  std::vector<NetworkRanks::Contact> contacts;
};

std::vector<RankLinks> link(auto& ranks, double patience_seconds, const auto&... contacts) {
  for (auto& one : ranks) CHECK(one.call(contacts...));
  std::vector<RankLinks> all;
  all.reserve(ranks.size());
  for (auto& one : ranks) {
    std::optional<RankLinks> links = one.answer(patience_seconds);
    if (!links) throw HungUp();
    all.push_back(std::move(*links));
  }
  return all;
}

std::vector<RankLinks> joined(Way way, int size, double patience_seconds = 60) {
  if (way == Way::kNetwork) {
    OnLoopback found(size);
    return link(found.ranks, patience_seconds, found.contacts);
  }
  const std::string name = fresh_name();
  std::vector<LocalRanks> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back(name, rank, size);
  return link(ranks, patience_seconds);
}

Descriptor stranger_calling(const NetworkRanks::Contact& contact, std::string_view text) {
  Descriptor made(socket(AF_INET, SOCK_STREAM, 0));
  CHECK(connect(made.number(), reinterpret_cast<const sockaddr*>(contact.data()),
                sizeof(sockaddr_in)) == 0);
  CHECK(write(made.number(), text.data(), text.size()) == std::ssize(text));
  return made;
}

std::vector<std::byte> bytes_from(unsigned seed, std::size_t size) {
  std::mt19937 random(seed);
  std::vector<std::byte> bytes(size);
  for (std::byte& one : bytes) one = static_cast<std::byte>(random());
  return bytes;
}

bool fails_to_meet(RankLinks& rank, std::string_view cause) {
  std::array<std::int64_t, 2> table{};
  return check::throws<Error>([&] { rank.exchange(std::array<std::int64_t, 2>{}, table); }, cause);
}

}  // namespace

TEST(every_rank_gets_what_was_meant_for_it_at_any_size) {
  for (const Way way : kWays) {
    for (int size = 1; size <= 5; ++size) {
      std::vector<RankLinks> all = joined(way, size);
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
}

TEST(a_rank_elsewhere_is_not_reached) {
  LocalRanks first(fresh_name(), 0, 2);
  LocalRanks second(fresh_name(), 1, 2);
  CHECK(first.call() && !second.call());
}

TEST(silence_ends_the_wait_and_all_later_ones) {
  for (const Way way : kWays) {
    std::vector<RankLinks> all = joined(way, 2, 0.01);
    CHECK(fails_to_meet(all[0], "timeout"));
    // A busy kernel may take a moment to pass on the end of a TCP connection.
    std::this_thread::sleep_for(std::chrono::milliseconds(way == Way::kNetwork ? 200 : 0));
    CHECK(fails_to_meet(all[1], "gone"));
    CHECK(fails_to_meet(all[0], "gone"));
  }
}

TEST(data_is_never_taken_for_words) {
  for (const Way way : kWays) {
    std::vector<RankLinks> all = joined(way, 2);
    all[0].trade(bytes_from(0, sizeof(std::int64_t)), 1, {}, 1);
    CHECK(fails_to_meet(all[1], "something else"));
  }
}

TEST(a_forked_child_neither_hangs_up_nor_keeps_the_line_open) {
  for (const Way way : kWays) {
    std::vector<RankLinks> all = joined(way, 2);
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
    const bool was_cut =
        check::throws<Error>([&] { all[1].trade(bytes_from(0, 1), 0, {}, 0); }, "");
    all[0].hang_up();
    const bool is_cut = fails_to_meet(all[1], "gone");
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    close(ends[0]);
    CHECK(has_hung_up && !was_cut && is_cut);
  }
}

TEST(a_message_of_another_size_is_refused) {
  for (const Way way : kWays) {
    for (const std::size_t expected : {99, 101}) {
      std::vector<RankLinks> all = joined(way, 2);
      std::vector<std::byte> taken(expected);
      all[0].trade(bytes_from(0, 100), 1, {}, 1);
      CHECK(check::throws<Error>([&] { all[1].trade({}, 0, taken, 0); }, "something else"));
    }
  }
}

TEST(callers_without_the_secret_neither_join_nor_hold_up_the_ranks) {
  OnLoopback found(2);
  std::vector<NetworkRanks::Contact> guessed = found.contacts;
  ++guessed[0].back();
  const Descriptor silent = stranger_calling(found.contacts[0], "");
  const Descriptor brief = stranger_calling(found.contacts[0], "hello");
  NetworkRanks of_another_job(1, 2);
  CHECK(of_another_job.call(guessed));

  std::vector<RankLinks> all = link(found.ranks, 5, found.contacts);
  std::vector<std::byte> taken(8);
  all[0].trade(bytes_from(1, 8), 1, {}, 1);
  all[1].trade({}, 0, taken, 0);
  CHECK(taken == bytes_from(1, 8));
}

TEST(ranks_do_without_the_network_where_gloo_is_set_up_in_another_way) {
  OnLoopback found(2);
  CHECK(!NetworkRanks(0, NetworkRanks::kMostRanks + 1).call({}));
  setenv("GLOO_DEVICE_TRANSPORT", "TCP_TLS", 1);
  NetworkRanks encrypting(0, 2);
  unsetenv("GLOO_DEVICE_TRANSPORT");
  CHECK(!encrypting.call({}) && !found.ranks[1].call({encrypting.contact()}));
  setenv("GLOO_SOCKET_IFNAME", "lo,lo", 1);
  CHECK(!NetworkRanks(0, 2).call({}));
}

TEST(a_rank_that_runs_out_of_descriptors_does_without_the_network) {
  OnLoopback found(2);
  CHECK(found.ranks[1].call(found.contacts));
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit few{3, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  const bool is_linked = found.ranks[0].answer(5).has_value();
  setrlimit(RLIMIT_NOFILE, &before);
  CHECK(!is_linked);
}
