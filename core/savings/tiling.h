// Which module calls run in tiles, and in how many.
//
// Tiles change what a block takes, so they are chosen as a profiled step reaches each block, from a
// trace without values. The step is measured with them, and all plans from that profile keep them.
#pragma once

#include <cstdint>
#include <vector>

#include "savings/planner.h"

namespace vramgov::plan {

// In multiples of a block's input: what attention's scores may come to, and a usual block.
inline constexpr Bytes kMostGrowth = 512;
inline constexpr Bytes kUsualGrowth = 32;

// What one call makes from its inputs. Weights and their casts are left out: tiles need them too.
struct Footprint {
  Bytes input_bytes = 0;
  Bytes output_bytes = 0;
  Bytes saved_bytes = 0;    // for the backward pass, beside its inputs and outputs
  Bytes passing_bytes = 0;  // the most at once, if nothing is saved
  Bytes largest_bytes = 0;
  Bytes boundary_bytes = 0;  // the results of the blocks within it
  bool draws = false;
  bool is_complete = true;

  // With its backward pass.
  Bytes training_bytes() const;
  // For a call that could be traced only this far.
  Footprint guessed() const;
};

enum class TileNeed : std::uint8_t {
  kNone,
  kWithoutDraws,  // offloading serves the rest, and keeps the dropout masks of a plain run
  kAll,
};

// Pure.
class TilePolicy {
 public:
  // One that `is_lean` follows a profile that did not fit, or whose plans did not.
  TilePolicy(const std::vector<Group>& groups, const Situation& situation, Aim aim, int blocks,
             bool is_lean);

  // Whether a block is worth tracing. `weight_bytes` includes their gradients.
  bool may_be_too_large(Bytes input_bytes, Bytes weight_bytes) const;
  TileNeed need_of_block(const Footprint& block, Bytes weight_bytes);
  // For such a block, or a module in it. 0 leaves it whole.
  int tiles_for(const Footprint& module, TileNeed need) const;
  // Whether the modules in a tile that has this share of the call must be tiled in turn.
  bool is_still_too_large(const Footprint& module, double share) const;
  // For a block that the model checkpoints itself, and that saves this much in spite of its tiles.
  bool offloads_remade(Bytes saved_bytes) const;

  // A module that holds many blocks is tiled as one if even their inputs would crowd the device.
  // It is worth tracing if no block's input can be larger than `activation_bytes`.
  bool may_tile_stack(Bytes activation_bytes, int blocks, Bytes weight_bytes) const;
  int tiles_for_stack(const Footprint& stack, Bytes weight_bytes) const;
  // With few rows, even its smallest tile has a large `share`, and nothing is saved within a tile.
  bool prefers_blocks(const Footprint& stack, double share) const;

  // Operators that take `bytes` in training are tiled by themselves, in a module that stays whole.
  // `whole_bytes` are their inputs and results with the gradients, which no tiles make smaller.
  bool must_tile_operators(Bytes bytes, Bytes whole_bytes);
  int tiles_for_operators(Bytes bytes, Bytes whole_bytes) const;

  // Whether a lean policy for this situation might lower the peak.
  bool could_do_more(const std::vector<Group>& groups, const Situation& situation) const;
  // Whether there is so much more room that fewer tiles may do.
  bool could_relax(Bytes room_bytes) const;
  bool had_more_room(Bytes room_bytes) const { return room_bytes < room_bytes_ - room_bytes_ / 4; }

 private:
  bool may_offload(Bytes bytes) const;
  Bytes spare_bytes_for(const Footprint& module) const;

  Bytes room_bytes_;
  Bytes spare_bytes_;        // for one block's weights and activations
  Bytes whole_spare_bytes_;  // before a lean policy has taken its part
  Bytes block_bytes_ = 0;    // the most weights and gradients of one
  Bytes lower_room_bytes_;
  bool wants_least_;
  bool is_lean_;
  int blocks_;
  Bytes largest_need_bytes_ = 0;
};

// Cuts `rows` into two or more tiles of about `tile_rows`; none if there are too few. A tile has at
// least two rows, since torch and the user's code treat a dimension of 1 in their own ways.
std::vector<int> tile_sizes(int rows, std::int64_t tile_rows);

}  // namespace vramgov::plan
