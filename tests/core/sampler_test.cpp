#include "memory/sampler.h"

#include <atomic>
#include <vector>

#include "base/error.h"
#include "check.h"
#include "memory/steady_supply.h"

using namespace vramgov;

namespace {

constexpr Bytes kFails = -1;

// The low-water mark after the background readings of `script`, among readings of 100.
Bytes low_after(const std::vector<Bytes>& script) {
  std::atomic<std::size_t> readings = 0;
  Sampler sampler([&](bool background) {
    const std::size_t index = background ? readings++ : script.size();
    const Bytes now_bytes = index < script.size() ? script[index] : 100;
    if (now_bytes == kFails) throw Error("no answer");
    return Supply{.now_bytes = now_bytes};
  });
  sampler.open();
  while (readings <= script.size()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const Bytes low_bytes = sampler.supply().low_bytes;
  CHECK(sampler.supply().low_bytes == 100);
  return low_bytes;
}

}  // namespace

TEST(a_dip_is_reported_once) { CHECK(low_after({100, 40, 30, 100}) == 40); }

TEST(a_torn_reading_is_no_dip) { CHECK(low_after({100, 10, 100, 20, 100}) == 100); }

TEST(a_failed_reading_is_skipped) { CHECK(low_after({kFails, kFails, 60, 60}) == 60); }

TEST(threads_may_open_and_close_at_once) {
  int readings = 0;
  Sampler sampler([&](bool background) {
    readings += background ? 0 : 1;
    return Supply{};
  });
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 100; ++round) {
        sampler.open();
        sampler.supply();
        sampler.close();
      }
    });
  }
  threads.clear();
  CHECK(readings == 800);
}

TEST(a_reading_is_reused_only_while_the_background_vouches_for_it) {
  const Supply first{.now_bytes = kGiB, .alone_bytes = kGiB};
  for (const Supply& changed : {Supply{.now_bytes = kGiB - 5 * kMiB, .alone_bytes = kGiB},
                                Supply{.now_bytes = kGiB, .alone_bytes = 2 * kGiB}}) {
    SteadySupply steady;
    steady.note_background(first, 1);
    CHECK(!steady.get(1));
    steady.note_fresh(first);
    CHECK(!steady.get(1));
    steady.note_background({.now_bytes = kGiB + kMiB, .alone_bytes = kGiB}, 1);
    CHECK(steady.get(1.01).value_or(Supply{}).now_bytes == kGiB && !steady.get(1.03));
    steady.note_background(changed, 1.01);
    steady.note_background(first, 1.01);
    CHECK(!steady.get(1.01));
  }
}
