#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "check.h"
#include "dryrun/books/ledger.h"

using vramgov::Bytes;
using vramgov::dryrun::Card;
using vramgov::dryrun::Ledger;

namespace {

constexpr Bytes kCapacityBytes = 1000;

struct File {
  File() = default;
  ~File() { close(descriptor); }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int descriptor = memfd_create("ledger", 0);
  std::string path = "/proc/self/fd/" + std::to_string(descriptor);
};

}  // namespace

TEST(users_that_come_and_go_agree_with_a_plain_model) {
  constexpr int kUsers = 6;
  constexpr int kDevices = 3;
  for (unsigned seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    const File file;
    const Ledger observer(file.path, kCapacityBytes);
    std::array<std::optional<Ledger>, kUsers> users;
    std::array<std::array<Bytes, kDevices>, kUsers> held{};
    const auto used = [&](int device) {
      Bytes sum = 0;
      for (const auto& row : held) sum += row[device];
      return sum;
    };
    for (int step = 0; step < 2000; ++step) {
      const int user = random() % kUsers;
      const int device = random() % kDevices;
      auto& slot = users[user];
      Ledger& ledger = slot ? *slot : slot.emplace(file.path, kCapacityBytes);
      if (const unsigned choice = random() % 10; choice == 0) {
        slot.reset();
        held[user] = {};
      } else if (choice < 4) {
        const Bytes bytes = random() % (held[user][device] + 1);
        ledger.give(device, bytes);
        held[user][device] -= bytes;
      } else {
        const Bytes left = kCapacityBytes - used(device);
        const Bytes bytes = choice == 4 ? left + random() % 2 : random() % 400;
        CHECK(ledger.take(device, bytes) == (bytes <= left));
        if (bytes <= left) held[user][device] += bytes;
      }
      for (int seen = 0; seen < kDevices; ++seen) CHECK(observer.used_bytes(seen) == used(seen));
    }
  }
}

TEST(racing_users_never_hold_more_than_the_card) {
  const File file;
  std::atomic<Bytes> held = 0;
  std::atomic<int> granted = 0;
  std::atomic<int> overdrawn = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (unsigned seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        Ledger ledger(file.path, kCapacityBytes);
        for (int step = 0; step < 3000; ++step) {
          const Bytes bytes = 300 + random() % 400;
          if (!ledger.take(0, bytes)) continue;
          ++granted;
          held += bytes;
          if (held > kCapacityBytes || ledger.used_bytes(0) > kCapacityBytes) {
            ++overdrawn;
          }
          held -= bytes;
          ledger.give(0, bytes);
        }
      });
    }
  }
  CHECK(granted > 0 && overdrawn == 0);
  CHECK(Ledger(file.path, kCapacityBytes).used_bytes(0) == 0);
}

TEST(a_user_killed_at_any_moment_leaves_neither_bytes_nor_locks) {
  const File file;
  Ledger survivor(file.path, kCapacityBytes);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  for (int round = 0; round < 50; ++round) {
    const pid_t victim = fork();
    CHECK(victim >= 0);
    if (victim == 0) {
      alarm(20);
      Ledger ledger(file.path, kCapacityBytes);
      ledger.take(0, 500);
      while (ledger.take(0, 100)) ledger.give(0, 100);
      _exit(1);
    }
    while (survivor.used_bytes(0) == 0) std::this_thread::yield();
    usleep(random() % 500);
    kill(victim, SIGKILL);
    int status = 0;
    CHECK(waitpid(victim, &status, 0) == victim && WIFSIGNALED(status));
    CHECK(survivor.take(0, kCapacityBytes));
    survivor.give(0, kCapacityBytes);
  }
}

TEST(a_context_makes_a_holder_even_without_bytes) {
  const File file;
  Ledger ledger(file.path, kCapacityBytes);
  ledger.set_context(1, true);
  CHECK(ledger.holders(0).empty());
  CHECK(ledger.holders(1).size() == 1 && ledger.holders(1)[0].pid == getpid());
  ledger.set_context(1, false);
  CHECK(ledger.holders(1).empty());
}

TEST(visible_devices_follow_the_rules_of_cuda) {
  using Indices = std::vector<int>;
  Card card;
  card.count = 3;
  CHECK(card.visible(nullptr) == Indices{0, 1, 2});
  CHECK(card.visible("2,0") == Indices{2, 0});
  CHECK(card.visible("0,2,-1,1") == Indices{0, 2});
  CHECK(card.visible("1,3,0") == Indices{1});
  CHECK(card.visible((Card::uuid_text(2) + "," + Card::uuid_text(1).substr(0, 8)).c_str()) ==
        Indices{2, 1});
  for (const char* nothing : {"", "-1", "x", "1,1", "GPU-", "GPU-ffff"}) {
    CHECK(card.visible(nothing).empty());
  }
}
