// What Python did in one call of a function, in a form that micro-batches can be compared by.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace vramgov {

struct Outline {
  int samples = 0;
  // A hash for each call of torch: of the function, its flags, and where its tensors came from.
  std::vector<std::int64_t> calls;
  std::vector<std::int64_t> sizes;  // those calls' integers, and the elements in their results
  std::vector<double> numbers;      // the Python numbers that the results are computed with
};

// For each of the numbers, the power of the samples that it is proportional to: -1, 0 or 1. The
// outlines are of the traces that `separate` has judged, which corrects for just these.
std::vector<int> number_powers(const Outline& large, const Outline& small);

// How Python treats `part` otherwise than `whole`, in words; empty if it does not. The sizes in a
// part that `is_trimmed` follow its width.
std::string departure(const Outline& whole, const Outline& part, const std::vector<int>& powers,
                      bool is_trimmed);

}  // namespace vramgov
