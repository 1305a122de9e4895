#include "step/padding.h"

#include <algorithm>
#include <cstring>

namespace vramgov {
namespace {

std::uint64_t bits(const Grid& grid, int row, int column) {
  std::uint64_t value = 0;
  std::memcpy(&value, grid.data + row * grid.row_stride_bytes + column * grid.column_stride_bytes,
              grid.element_bytes);
  return value;
}

int length(std::span<const Grid> grids, std::span<const std::uint64_t> fills, int row, int width) {
  for (; width > 0; --width) {
    for (std::size_t i = 0; i < grids.size(); ++i) {
      if (bits(grids[i], row, width - 1) != fills[i]) return width;
    }
  }
  return 0;
}

std::optional<Mask> find_mask(const Grid& grid, std::uint64_t fill, std::span<const int> lengths) {
  Mask mask{bits(grid, 0, 0), true};
  if (mask.present == fill) return std::nullopt;
  for (int row = 0; row < std::ssize(lengths); ++row) {
    for (int column = 0; column < lengths[row]; ++column) {
      const std::uint64_t value = bits(grid, row, column);
      if (value == mask.present) continue;
      if (value != fill || column == 0) return std::nullopt;
      mask.is_solid = false;
    }
  }
  return mask;
}

}  // namespace

Padding find_padding(std::span<const Grid> grids, int samples, int width) {
  Padding padding;
  std::vector<std::uint64_t> last(grids.size());
  int shortest = width + 1;
  for (int row = 0; row < samples; ++row) {
    for (std::size_t i = 0; i < grids.size(); ++i) last[i] = bits(grids[i], row, width - 1);
    // A sample that is constant throughout may be data, so it names the fills as a last resort.
    const int found = length(grids, last, row, width);
    const int rank = found == 0 ? std::max(width - 2, 0) : found;
    if (rank < shortest) {
      shortest = rank;
      padding.fills = last;
    }
  }
  for (int row = 0; row < samples; ++row) {
    padding.lengths.push_back(std::max(length(grids, padding.fills, row, width), 1));
  }
  for (std::size_t i = 0; i < grids.size(); ++i) {
    padding.masks.push_back(find_mask(grids[i], padding.fills[i], padding.lengths));
  }
  return padding;
}

}  // namespace vramgov
