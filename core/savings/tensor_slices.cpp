#include "savings/tensor_slices.h"

#include <algorithm>

namespace vramgov::plan {
namespace {

constexpr Bytes kMostTensorSliceBytes = 256 * kMiB;

}  // namespace

std::vector<TensorSlice> tensor_slices(const std::vector<Bytes>& needs, Bytes free_bytes,
                                       Bytes window_bytes) {
  // A third is for fragments.
  const Bytes usable_bytes = (free_bytes - window_bytes) / 3 * 2;
  const bool overlaps = window_bytes > 0;
  const Bytes most_bytes = std::min(usable_bytes / (overlaps ? 2 : 1), kMostTensorSliceBytes);
  std::vector<TensorSlice> slices(1);
  Bytes before_bytes = 0;
  Bytes bytes = 0;
  for (const Bytes need : needs) {
    if (slices.back().parameters > 0 && bytes + need > most_bytes) {
      slices.emplace_back();
      before_bytes = bytes;
      bytes = 0;
    }
    bytes += need;
    ++slices.back().parameters;
    slices.back().is_prefetched =
        overlaps && slices.size() > 1 && before_bytes + bytes <= usable_bytes;
  }
  return slices;
}

}  // namespace vramgov::plan
