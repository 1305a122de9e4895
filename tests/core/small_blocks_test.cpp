#include "memory/small_blocks.h"

#include <algorithm>
#include <random>
#include <span>
#include <vector>

#include "check.h"

using namespace vramgov;

TEST(blocks_are_aligned_apart_and_counted_to_the_byte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  SmallBlocks blocks;
  std::vector<std::span<char>> live;
  Bytes total_bytes = 0;
  for (int turn = 0; turn < 20'000; ++turn) {
    if (live.empty() || random() % 100 < 52) {
      const Bytes size_bytes = 1 + random() % (4U << random() % 13);
      auto* block = static_cast<char*>(blocks.allocate(size_bytes));
      const auto address = reinterpret_cast<Address>(block);
      CHECK(block != nullptr && address % 64 == 0 && blocks.contains(address));
      std::ranges::fill(live.emplace_back(block, size_bytes), static_cast<char>(address >> 6));
      total_bytes += size_bytes;
    } else {
      std::swap(live[random() % live.size()], live.back());
      const std::span<char> block = live.back();
      const auto mark = static_cast<char>(reinterpret_cast<Address>(block.data()) >> 6);
      CHECK(std::ranges::all_of(block, [&](char byte) { return byte == mark; }));
      blocks.deallocate(block.data());
      total_bytes -= std::ssize(block);
      live.pop_back();
    }
    CHECK(blocks.total_bytes() == total_bytes);
  }
}

TEST(a_full_region_serves_only_what_comes_back) {
  SmallBlocks blocks;
  CHECK(blocks.allocate(SmallBlocks::kLargestBytes + 1) == nullptr && !blocks.contains(0));
  void* last = nullptr;
  while (void* block = blocks.allocate(kKiB)) last = block;
  CHECK(blocks.total_bytes() == SmallBlocks::kRegionBytes);
  CHECK(!blocks.contains(reinterpret_cast<Address>(last) + kKiB));
  blocks.deallocate(last);
  CHECK(blocks.allocate(1) == nullptr && blocks.allocate(kKiB - 1) == last);
}
