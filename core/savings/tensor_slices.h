// Slices of an optimizer's step whose tensors stay whole.
#pragma once

#include <vector>

#include "base/units.h"

namespace vramgov::plan {

struct TensorSlice {
  int parameters = 0;
  bool is_prefetched = false;  // while the slice before it is stepped
};

// `needs` is what each parameter's update takes on the device, in the optimizer's order, which the
// slices keep. There is always one slice, and one parameter makes a slice even if it is too large.
std::vector<TensorSlice> tensor_slices(const std::vector<Bytes>& needs, Bytes free_bytes,
                                       Bytes window_bytes);

}  // namespace vramgov::plan
