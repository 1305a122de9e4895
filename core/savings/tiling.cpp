#include "savings/tiling.h"

#include <algorithm>

#include "savings/floor.h"

namespace vramgov::plan {
namespace {

// For the least peak, blocks are not cut below this or their weights.
constexpr Bytes kLeastBlockBytes = 64 * kMiB;
// More than this in each step takes longer to offload than to recompute.
constexpr Bytes kMostOffloadedForDraws = 512 * kMiB;
constexpr Bytes kLeastTileBytes = 256 * kKiB;
constexpr int kMostTiles = 1024;
constexpr int kLeanDivisor = 4;
constexpr int kRowMultiple = 64;

Bytes spare_bytes_of(const std::vector<Group>& groups, const Situation& situation) {
  const std::vector<Home> homes =
      homes_away(groups, std::vector(groups.size(), Home::kDevice), situation.lower_room_bytes);
  // Unrelated tensors do not widen the margin.
  Bytes bytes = situation.room_bytes - situation.other_bytes;
  bytes -= bytes / 8;
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (homes[index] == Home::kDevice) bytes -= groups[index].bytes();
  }
  return std::max<Bytes>(bytes, 0);
}

int count_of(Bytes bytes, Bytes tile_bytes) {
  tile_bytes = std::max({tile_bytes, kLeastTileBytes, bytes / kMostTiles + 1});
  return bytes <= tile_bytes ? 0 : static_cast<int>((bytes + tile_bytes - 1) / tile_bytes);
}

}  // namespace

// A backward operator holds a gradient of its result and one of its input. A chain of elementwise
// ones, as in a norm, saves little and holds several.
Bytes Footprint::training_bytes() const {
  return std::max(saved_bytes + output_bytes + 2 * largest_bytes, 5 * passing_bytes / 2);
}

Footprint Footprint::guessed() const {
  Footprint whole = *this;
  whole.is_complete = false;
  whole.output_bytes = input_bytes;
  whole.saved_bytes = std::max(saved_bytes, kUsualGrowth * input_bytes);
  whole.largest_bytes = std::max(largest_bytes, input_bytes);
  return whole;
}

TilePolicy::TilePolicy(const std::vector<Group>& groups, const Situation& situation, Aim aim,
                       int blocks, bool is_lean)
    : room_bytes_(situation.room_bytes),
      spare_bytes_(spare_bytes_of(groups, situation)),
      whole_spare_bytes_(spare_bytes_),
      lower_room_bytes_(situation.lower_room_bytes),
      wants_least_(aim == Aim::kLeast),
      is_lean_(is_lean),
      blocks_(blocks) {
  for (const Group& group : groups) {
    if (!group.is_movable) continue;
    block_bytes_ = std::max(block_bytes_, group.weight_bytes + group.gradient_bytes);
    lower_room_bytes_ -= std::min(group.bytes(), lower_room_bytes_);
  }
  if (wants_least_) spare_bytes_ = std::min(spare_bytes_, std::max(block_bytes_, kLeastBlockBytes));
  if (is_lean) spare_bytes_ /= kLeanDivisor;
}

bool TilePolicy::may_be_too_large(Bytes input_bytes, Bytes weight_bytes) const {
  return is_lean_ || kMostGrowth * input_bytes + weight_bytes > spare_bytes_;
}

bool TilePolicy::may_offload(Bytes bytes) const {
  return !is_lean_ &&
         bytes <= std::min(lower_room_bytes_, wants_least_ ? kUnlimited : kMostOffloadedForDraws);
}

TileNeed TilePolicy::need_of_block(const Footprint& block, Bytes weight_bytes) {
  largest_need_bytes_ = std::max(largest_need_bytes_, block.training_bytes());
  // Its inputs stay, and the gradient of its result waits.
  const Bytes free_bytes =
      spare_bytes_ - (wants_least_ ? 0 : weight_bytes + block.input_bytes + block.output_bytes);
  const Bytes offloading_bytes = std::max(block.passing_bytes, 3 * block.largest_bytes);
  const bool offloading_serves =
      offloading_bytes <= free_bytes && may_offload(block.saved_bytes * blocks_);
  if (wants_least_ && offloading_serves) return TileNeed::kNone;
  if (block.training_bytes() <= free_bytes - free_bytes / 4) return TileNeed::kNone;
  const bool keeps_draws = offloading_serves || (wants_least_ && spare_bytes_ < room_bytes_ / 8);
  return keeps_draws ? TileNeed::kWithoutDraws : TileNeed::kAll;
}

// What a module saves adds up over a block. What passes is there for a moment, beside the rest.
int TilePolicy::tiles_for(const Footprint& module, TileNeed need) const {
  if (need == TileNeed::kNone || (module.draws && need != TileNeed::kAll)) return 0;
  const Bytes passing_bytes = module.passing_bytes - module.output_bytes;
  const Bytes spare_bytes = spare_bytes_for(module);
  const bool gains = module.saved_bytes > std::max(spare_bytes / 16, module.input_bytes) ||
                     passing_bytes > std::max(spare_bytes / 4, module.output_bytes / 2);
  return gains ? count_of(module.training_bytes(), spare_bytes / 8) : 0;
}

// A step that is sure not to fit only measures its floor, and tiny tiles would make that slow.
Bytes TilePolicy::spare_bytes_for(const Footprint& module) const {
  const Bytes least_bytes = std::max(block_bytes_, 2 * module.input_bytes + module.output_bytes);
  return whole_spare_bytes_ < least_bytes ? least_bytes : spare_bytes_;
}

bool TilePolicy::is_still_too_large(const Footprint& module, double share) const {
  return share * module.training_bytes() >
         std::max(spare_bytes_for(module) / 3, 2 * kLeastTileBytes);
}

bool TilePolicy::offloads_remade(Bytes saved_bytes) const { return saved_bytes > spare_bytes_ / 2; }

// Its weights stay for all tiles, with a tile's gradients and their sums.
bool TilePolicy::may_tile_stack(Bytes activation_bytes, int blocks, Bytes weight_bytes) const {
  return !wants_least_ && 2 * weight_bytes <= spare_bytes_ / 2 &&
         2 * activation_bytes * (blocks + 1) > spare_bytes_ - 2 * weight_bytes;
}

// Half is left for its other calls, as in a loss over pairs, and for a block at work.
int TilePolicy::tiles_for_stack(const Footprint& stack, Bytes weight_bytes) const {
  const Bytes free_bytes = spare_bytes_ - 2 * weight_bytes;
  if (2 * stack.boundary_bytes <= free_bytes) return 0;
  if (stack.draws && may_offload(stack.saved_bytes)) return 0;
  return count_of(stack.training_bytes(), free_bytes / 4);
}

// Block by block, a step holds a few of the whole batch's tensors at once.
bool TilePolicy::prefers_blocks(const Footprint& stack, double share) const {
  return share * stack.training_bytes() > std::max(spare_bytes_ / 2, 4 * stack.largest_bytes);
}

bool TilePolicy::must_tile_operators(Bytes bytes, Bytes whole_bytes) {
  largest_need_bytes_ = std::max(largest_need_bytes_, bytes);
  return bytes > whole_bytes && bytes + whole_bytes > spare_bytes_ - spare_bytes_ / 4;
}

// As few as fit, since each tile of an RNN takes about as long as the whole.
int TilePolicy::tiles_for_operators(Bytes bytes, Bytes whole_bytes) const {
  return count_of(bytes, std::max((spare_bytes_ - whole_bytes) / 2, whole_bytes / 8));
}

bool TilePolicy::could_do_more(const std::vector<Group>& groups, const Situation& situation) const {
  const Bytes lean_bytes = spare_bytes_of(groups, situation) / kLeanDivisor;
  return lean_bytes >= kLeastTileBytes && lean_bytes < spare_bytes_ - spare_bytes_ / 4 &&
         largest_need_bytes_ > lean_bytes;
}

bool TilePolicy::could_relax(Bytes room_bytes) const {
  return room_bytes - room_bytes_ > room_bytes_ / 2;
}

std::vector<int> tile_sizes(int rows, std::int64_t tile_rows) {
  if (rows < 4) return {};
  int size = static_cast<int>(std::clamp<std::int64_t>(tile_rows, 2, (rows + 1) / 2));
  if (size == tile_rows && size >= 4 * kRowMultiple) size -= size % kRowMultiple;
  std::vector<int> sizes(rows / size, size);
  if (rows % size == 1) ++sizes.back();
  if (rows % size > 1) sizes.push_back(rows % size);
  return sizes;
}

}  // namespace vramgov::plan
