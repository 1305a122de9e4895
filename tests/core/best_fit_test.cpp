#include "memory/best_fit.h"

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "check.h"
#include "memory/range_map.h"

using namespace vramgov;

namespace {

constexpr Bytes kGrain = BestFit::kGrainBytes;

// The shortest run of free grains that is long enough, the first of equals.
std::optional<Bytes> scan(const std::vector<bool>& used, Bytes grains) {
  std::optional<Bytes> best;
  Bytes best_length = kUnlimited;
  for (Bytes start = 0, end = 0; start < std::ssize(used); start = ++end) {
    while (end < std::ssize(used) && !used[end]) ++end;
    if (end - start >= grains && end - start < best_length) {
      best = start * kGrain;
      best_length = end - start;
    }
  }
  return best;
}

Bytes grains_of(Bytes size) { return (size + kGrain - 1) / kGrain; }

}  // namespace

TEST(places_blocks_as_a_full_scan_does) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<bool> used(500);
  BestFit fit(std::ssize(used) * kGrain);
  std::map<Bytes, Bytes> live;
  for (int round = 0; round < 20000; ++round) {
    if (live.empty() || random() % 100 < 55) {
      const Bytes size = 1 + random() % (30 * kGrain);
      const auto offset = fit.take(size, 1);
      CHECK(offset == scan(used, grains_of(size)));
      if (!offset) continue;
      live[*offset] = size;
      std::fill_n(used.begin() + *offset / kGrain, grains_of(size), true);
    } else {
      const auto [offset, size] = *std::next(live.begin(), random() % live.size());
      CHECK(fit.give(offset) == size);
      CHECK(fit.give(offset) == 0);
      std::fill_n(used.begin() + offset / kGrain, grains_of(size), false);
      live.erase(offset);
    }
  }
}

TEST(padding_before_an_aligned_block_is_not_lost) {
  BestFit fit(16384);
  CHECK(fit.take(100, 64) == 0);
  CHECK(fit.take(100, 4096) == 4096);
  CHECK(fit.take(100, 64) == 128);
  for (const Bytes offset : {4096, 0, 128}) CHECK(fit.give(offset) == 100);
  CHECK(fit.take(16384, 64) == 0);
  CHECK(!BestFit(0).take(1, 64));
}

TEST(a_range_map_counts_each_byte_once) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  RangeMap ranges;
  std::vector<RangeMap::Tag> owner(300);
  std::map<RangeMap::Tag, std::pair<Address, Bytes>> added;
  for (RangeMap::Tag tag = 1; tag < 10000; ++tag) {
    const Address start = random() % 250;
    const Bytes size = 1 + random() % 50;
    const auto first = owner.begin() + start;
    CHECK(ranges.add(start, size, tag) == std::count(first, first + size, 0));
    std::replace(first, first + size, RangeMap::Tag{0}, tag);
    added[tag] = {start, size};
    if (added.size() > 8) {
      const auto [old, range] = *std::next(added.begin(), random() % added.size());
      CHECK(ranges.remove_tagged(range.first, range.second, old) ==
            std::count(owner.begin(), owner.end(), old));
      std::replace(owner.begin(), owner.end(), old, RangeMap::Tag{0});
      added.erase(old);
    }
    CHECK(ranges.total_bytes() == std::ssize(owner) - std::count(owner.begin(), owner.end(), 0));
    CHECK(ranges.contains(start) == (owner[start] != 0));
  }
}
