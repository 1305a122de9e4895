// What one operator does to the samples in its inputs.
#pragma once

#include <optional>
#include <span>

#include "split/layout.h"

namespace vramgov {

struct Operand {
  const Argument* argument = nullptr;
  std::optional<Placement> rows;  // unset: the same for all samples
  bool counts_up = false;         // whether its values are the indices along its axis
};

enum class Effect {
  kKeepsApart,
  kSums,             // over the samples
  kAverages,         // over a fixed number of elements for each row
  kAveragesTargets,  // over the targets that count
  kSelects,          // rows, by a mask
  kMixes,
  kUnknown,
};

// At least one operand has rows. The caller checks that all of them lay their rows out alike, and
// that an output of kKeepsApart has exactly one growing dimension.
Effect effect_of(const Operator& op, std::span<const Operand> operands);

// The operand that picks rows by truth values, if there is one.
const Operand* find_mask(const Operator& op, std::span<const Operand> operands);

}  // namespace vramgov
