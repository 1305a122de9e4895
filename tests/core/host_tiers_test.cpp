#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <span>

#include "check.h"
#include "memory/host_heap.h"
#include "stress.h"

using namespace vramgov;

namespace {

using Block = std::span<unsigned char>;

Block take(HostHeap& heap, Bytes size_bytes) {
  auto* start = static_cast<unsigned char*>(heap.allocate(size_bytes, 64));
  return {start, static_cast<std::size_t>(start != nullptr ? size_bytes : 0)};
}

bool is_spilled(HostHeap& heap, Block block) {
  return heap.is_spilled(reinterpret_cast<Address>(block.data()), std::ssize(block));
}

bool holds_only(Block block, unsigned char value) {
  return std::ranges::count(block, value) == std::ssize(block);
}

}  // namespace

TEST(no_tier_exceeds_its_cap_in_a_million_operations_on_eight_threads) {
  constexpr Bytes kBudget = 160 * kKiB;
  constexpr Bytes kSpill = 48 * kKiB;
  HostHeap heap(kGiB);
  Tally tally{};
  heap.report_to(tally);
  heap.set_allowance({kBudget, kSpill});
  // By the test's own count, which lags on the safe side.
  std::atomic<Bytes> in_ram_bytes = 0;
  std::atomic<Bytes> all_bytes = 0;
  std::atomic<int> faults = 0;
  const auto mark = [](Block block) { return static_cast<unsigned char>(block.size()); };
  check::stress(
      1'000'000,
      [&](std::mt19937& random) -> std::optional<Block> {
        const Block block = take(heap, 1 + random() % (random() % 16 == 0 ? 90'000 : 6'000));
        if (block.empty()) return std::nullopt;
        block.front() = block.back() = mark(block);
        const Bytes size = std::ssize(block);
        if (!is_spilled(heap, block) && in_ram_bytes.fetch_add(size) + size > kBudget) ++faults;
        if (all_bytes.fetch_add(size) + size > kBudget + kSpill) ++faults;
        return block;
      },
      [&](Block block) {
        if (block.front() != mark(block) || block.back() != mark(block)) ++faults;
        if (!is_spilled(heap, block)) in_ram_bytes -= std::ssize(block);
        all_bytes -= std::ssize(block);
        heap.deallocate(block.data());
      });
  CHECK(faults == 0 && tally.refusals > 1000 && heap.usage().allocated_bytes == 0);
  CHECK(tally.on_device.get() <= kBudget && tally.spilled.get() == kSpill);
}

TEST(a_block_takes_the_rest_of_both_tiers_from_a_file_full_of_holes) {
  HostHeap heap(kGiB);
  heap.set_allowance({kMiB, kMiB});
  const Block ballast = take(heap, kMiB);
  std::vector<Block> small(16);
  for (Block& slot : small) std::ranges::fill(slot = take(heap, 64 * kKiB), 1);
  for (std::size_t i = 0; i < small.size(); i += 2) heap.deallocate(small[i].data());
  heap.deallocate(ballast.data());
  CHECK(take(heap, 3 * kMiB / 2 + 1).empty());
  const Block large = take(heap, 3 * kMiB / 2);
  std::ranges::fill(large, 2);
  CHECK(!large.empty() && heap.usage().spilled_bytes == kMiB && holds_only(large, 2));
  for (std::size_t i = 1; i < small.size(); i += 2) CHECK(holds_only(small[i], 1));
}

TEST(after_a_fork_neither_side_sees_the_other_write_spilled_blocks) {
  HostHeap heap(kGiB);
  heap.set_allowance({kMiB, 2 * kMiB});
  const Block block = take(heap, 2 * kMiB);
  std::ranges::fill(block, 1);
  std::array<int, 2> gate{};
  CHECK(pipe(gate.data()) == 0);
  char word = 0;
  const pid_t child = fork();
  if (child == 0) {
    const bool intact = read(gate[0], &word, 1) == 1 && holds_only(block, 1);
    std::ranges::fill(block, 3);
    // Its own caps are whole, and hold.
    const Block own = take(heap, 3 * kMiB);
    std::ranges::fill(own, 4);
    _exit(intact && !own.empty() && take(heap, 1).empty() ? 0 : 1);
  }
  std::ranges::fill(block, 2);
  int status = -1;
  CHECK(write(gate[1], &word, 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
  CHECK(holds_only(block, 2));
}

TEST(a_spill_that_the_disk_cannot_take_changes_nothing) {
  HostHeap heap(kGiB);
  const auto refuses = [&](const Allowance& allowance, const char* part) {
    return check::throws<InvalidInput>([&] { heap.set_allowance(allowance); }, part);
  };
  CHECK(refuses({kMiB, kGiB * kGiB / 2}, " free ("));
  CHECK(refuses({kMiB, kMiB, "/no/such/folder"}, "is not a folder"));
  const Block block = take(heap, 4 * kMiB);
  CHECK(!block.empty() && !is_spilled(heap, block));
  heap.deallocate(block.data());
}

TEST(a_reservation_is_resident_and_outlasts_every_trim) {
  HostHeap heap(kGiB);
  heap.resize_reservation(32 * kMiB);
  CHECK(heap.resident_bytes() == 32 * kMiB);
  const Block block = take(heap, 20 * kMiB);
  std::ranges::fill(block, 1);
  heap.set_limit(0);
  heap.release_cache();
  CHECK(heap.usage().reserved_bytes == 32 * kMiB);
  heap.resize_reservation(0);
  CHECK(heap.resident_bytes() == 20 * kMiB && holds_only(block, 1));
  heap.deallocate(block.data());
  CHECK(heap.usage().reserved_bytes == 0);
}
