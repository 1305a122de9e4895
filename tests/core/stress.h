#pragma once

#include <optional>
#include <random>
#include <thread>
#include <vector>

namespace check {

// Eight threads, each with a seed of its own, take and give back at random: `operations` in all.
// `take(random)` returns an optional. Everything is given back at the end.
template <class Take, class Give>
void stress(int operations, const Take& take, const Give& give) {
  constexpr int kThreads = 8;
  constexpr std::size_t kMostHeld = 8;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int seed = 0; seed < kThreads; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      std::vector<typename decltype(take(random))::value_type> held;
      for (int step = 0; step < operations / kThreads; ++step) {
        if (random() % kMostHeld < held.size()) {
          std::swap(held[random() % held.size()], held.back());
          give(held.back());
          held.pop_back();
        } else if (const auto taken = take(random)) {
          held.push_back(*taken);
        }
      }
      for (const auto& block : held) give(block);
    });
  }
}

}  // namespace check
