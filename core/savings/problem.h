// Choosing the cheapest savings that meet a budget: the plain problem, and its check.
#pragma once

#include <optional>
#include <vector>

#include "base/units.h"

namespace vramgov::plan {

// A step goes forward through the places 0 to n-1, backward through them, and then updates. An
// option takes so many bytes before its place's forward pass, in it, and so on.
struct Option {
  double seconds = 0;
  Bytes before = 0;
  Bytes forward = 0;
  Bytes between = 0;
  Bytes backward = 0;
  Bytes after = 0;
  Bytes update = 0;  // on top of `after`, in the optimizer's step
  Bytes lower = 0;   // in host memory
};

// One choice to make. Its last option is the leanest on the device.
struct Knob {
  int place = 0;
  std::vector<Option> options;
};

struct Problem {
  std::vector<Bytes> base_bytes;  // at each of the 2n + 1 moments, in their order
  std::vector<Knob> knobs;
  Bytes budget_bytes = kUnlimited;
  Bytes lower_budget_bytes = kUnlimited;

  int backward_moment(int place) const { return std::ssize(base_bytes) - 2 - place; }
};

using Choices = std::vector<int>;  // an option for each knob

// Nothing if it finds none that fits.
std::optional<Choices> solve(const Problem& problem);

struct Outcome {
  Bytes peak_bytes = 0;
  int peak_moment = 0;
  Bytes lower_bytes = 0;
  double seconds = 0;
  bool fits = false;
};

// These share no code with `solve`.
std::vector<Bytes> moments_of(const Problem& problem, const Choices& choices);
Outcome validate(const Problem& problem, const Choices& choices);

}  // namespace vramgov::plan
