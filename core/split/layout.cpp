#include "split/layout.h"

#include <algorithm>

namespace vramgov {

std::vector<int> growing_axes(const TensorView& view, const TensorView& small) {
  std::vector<int> axes;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.rank() != small.rank() || view.sizes[axis] != small.sizes[axis]) axes.push_back(axis);
  }
  return axes;
}

std::optional<std::int64_t> inner_of(const TensorView& view, int axis, std::int64_t row_bytes,
                                     std::int64_t rows) {
  const std::int64_t step = view.strides[axis] * view.element_bytes;
  const std::int64_t period = row_bytes * rows;
  if (step <= 0 || period <= 0 || row_bytes % step != 0) return std::nullopt;
  const std::int64_t inner = row_bytes / step;
  if (view.sizes[axis] % (inner * rows) != 0) return std::nullopt;

  std::int64_t reach = view.offset * view.element_bytes % period;
  for (int other = 0; other < view.rank(); ++other) {
    const std::int64_t stride = view.strides[other] * view.element_bytes;
    if (other != axis)
      reach += std::max<std::int64_t>(view.sizes[other] - 1, 0) * (stride % period);
  }
  return reach < step ? std::optional(inner) : std::nullopt;
}

}  // namespace vramgov
