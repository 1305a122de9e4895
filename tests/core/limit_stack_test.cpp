#include "memory/limit_stack.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "check.h"
#include "memory/host_heap.h"

using namespace vramgov;

namespace {

bool admits(HostHeap& heap, Bytes size_bytes) {
  void* block = heap.allocate(size_bytes, 64);
  if (block != nullptr) heap.deallocate(block);
  return block != nullptr;
}

}  // namespace

TEST(a_scope_replaces_its_owners_limit_and_cannot_exceed_an_outer_step) {
  HostHeap heap(kGiB);
  LimitStack stack(heap);
  const auto outer = stack.add_owner(false);
  const auto inner = stack.add_owner(false);
  stack.rest(inner, 100);
  stack.rest(outer, 200);
  CHECK(admits(heap, 200) && !admits(heap, 201));

  const auto step = stack.push(outer, kUnlimited, true);
  CHECK(stack.in_step(outer) && !stack.in_step(inner) && admits(heap, kMiB));
  stack.push(outer, 500, false);
  const auto inner_step = stack.push(inner, 900, true);
  CHECK(stack.limit_bytes() == 500 && stack.outer_bytes(inner) == 500);
  stack.pop(inner_step);
  CHECK(stack.limit_bytes() == 500);
  stack.pop(step);  // with the scope that was left open inside it
  CHECK(!stack.in_step(outer) && stack.limit_bytes() == 200);
  stack.remove_owner(outer);
  CHECK(stack.limit_bytes() == 100);
}

TEST(a_standing_limit_binds_governors_and_a_resting_governor_binds_it) {
  HostHeap heap(kGiB);
  LimitStack stack(heap);
  const auto wrapped = stack.add_owner(true);
  const auto governor = stack.add_owner(false);
  stack.rest(governor, 300);
  stack.rest(wrapped, 400);
  CHECK(stack.outer_bytes(wrapped) == 300 && stack.outer_bytes(governor) == 400);
  const auto lifted = stack.push(wrapped, kUnlimited, false);
  CHECK(stack.limit_bytes() == 300);
  stack.pop(lifted);
  stack.push(governor, kUnlimited, true);
  CHECK(stack.limit_bytes() == 400);
}

TEST(every_scope_puts_back_the_limit_that_it_found) {
  std::mt19937 random(17);  // NOLINT(bugprone-random-generator-seed)
  HostHeap heap(kGiB);
  LimitStack stack(heap);
  const std::vector owners{stack.add_owner(false), stack.add_owner(false), stack.add_owner(true)};
  std::vector<std::pair<LimitStack::Ticket, Bytes>> open;
  for (int turn = 0; turn < 20'000; ++turn) {
    const auto owner = owners[random() % owners.size()];
    const auto limit_bytes = static_cast<Bytes>(1 + random() % 1000);
    if (open.empty()) stack.rest(owners[random() % owners.size()], limit_bytes + 7);
    if (open.empty() || (open.size() < 6 && random() % 2 == 0)) {
      const Bytes before_bytes = stack.limit_bytes();
      open.emplace_back(stack.push(owner, limit_bytes, false), before_bytes);
      CHECK(stack.limit_bytes() == std::min(limit_bytes, stack.outer_bytes(owner)));
      if (random() % 4 == 0) CHECK(stack.replace_limit(owner, kUnlimited));
    } else {
      stack.pop(open.back().first);
      CHECK(stack.limit_bytes() == open.back().second);
      open.pop_back();
    }
  }
}

TEST(spill_is_allowed_beyond_the_allowance_and_only_until_its_scope_ends) {
  HostHeap heap(kGiB);
  heap.set_allowance({kUnlimited, kMiB});
  LimitStack stack(heap);
  const auto owner = stack.add_owner(false);
  stack.rest(owner, 0);
  CHECK(!stack.allow_spill(owner, kMiB, ""));
  const auto scope = stack.push(owner, 0, false);
  CHECK(stack.allow_spill(owner, 2 * kMiB, ""));
  stack.pop(stack.push(owner, 0, false));
  CHECK(admits(heap, kMiB) && admits(heap, 3 * kMiB) && !admits(heap, 3 * kMiB + 1));
  auto* kept = static_cast<char*>(heap.allocate(2 * kMiB, 64));
  stack.pop(scope);
  std::fill_n(kept, 2 * kMiB, 'x');
  CHECK(!admits(heap, 1));
  heap.deallocate(kept);
  CHECK(admits(heap, kMiB) && !admits(heap, kMiB + 1));
}
