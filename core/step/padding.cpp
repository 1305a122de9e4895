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
    padding.lengths.push_back(length(grids, padding.fills, row, width));
  }
  return padding;
}

}  // namespace vramgov
