#pragma once

#include "split/trace.h"

namespace vramgov {

// Whether two traces of the same samples, with much padding and with little, show that the outputs
// do not depend on the padding.
//
// Comparing only the outputs would miss a term that happens to be zero for these samples, or whose
// coefficient is zero for now. So every value on the way to them that has the same shape in both
// traces must have the same norm, and no mean may be taken over padded positions.
bool ignores_padding(const Trace& wide, const Trace& narrow, double tolerance);

}  // namespace vramgov
