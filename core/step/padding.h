// Finds how much of each sample is padding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace vramgov {

// A [samples, width] tensor in host memory, of any element type of up to 8 bytes.
struct Grid {
  const std::byte* data = nullptr;
  std::int64_t row_stride_bytes = 0;
  std::int64_t column_stride_bytes = 0;
  int element_bytes = 0;
};

// A grid that holds one value beside its fill, with which every sample starts.
struct Mask {
  std::uint64_t present = 0;  // that value's bits
  bool is_solid = false;      // whether the fill comes only past a sample's length
};

struct Padding {
  std::vector<std::uint64_t> fills;  // the bits that each grid is padded with
  std::vector<int>
      lengths;  // at least 1. Past its length, a sample holds only fills, in every grid
  std::vector<std::optional<Mask>> masks;  // for each grid
};

// The fills are the last values of the sample whose end is constant for longest.
Padding find_padding(std::span<const Grid> grids, int samples, int width);

}  // namespace vramgov
