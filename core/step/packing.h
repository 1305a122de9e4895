// Packs a batch's samples into pieces.
#pragma once

#include <functional>

#include "step/policy.h"
#include "step/work.h"

namespace vramgov {

using Fits = std::function<bool(const Shape&)>;

// The fewest pieces that fit, or more where that saves work by trimming padding. A piece of the
// smallest allowed size is used even if it does not fit. Every sample is in exactly one piece.
Plan pack(const Work& work, const Policy& policy, const Fits& fits);

// Cuts the plan's pieces further, until there are `count` or none may be smaller. None grows.
Plan spread(const Plan& plan, const Work& work, const Policy& policy, int count);

// The fewest samples that a piece may have.
int smallest_piece(const Work& work, const Policy& policy);

}  // namespace vramgov
