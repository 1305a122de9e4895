// What traces show about running one module's call in tiles. Its inputs are the traces' batch.
#pragma once

#include <cstdint>
#include <vector>

#include "savings/tiling.h"
#include "split/separation.h"

namespace vramgov {

// `saved` are the storages that autograd has saved, and `boundaries` the results of blocks.
plan::Footprint footprint_of(const Trace& trace, const std::vector<std::uint64_t>& saved,
                             const std::vector<std::uint64_t>& boundaries, bool on_gpu);

// As `separate`, but nothing is corrected: each row of the results must follow from its own row
// of the inputs.
Separation separate_tiles(const Trace& whole, const Trace& tile);

}  // namespace vramgov
