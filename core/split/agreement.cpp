#include "split/agreement.h"

#include <algorithm>
#include <cmath>

namespace vramgov {

double rounding_tolerance(double epsilon, bool is_only_evidence) {
  if (epsilon < 1e-12) return is_only_evidence ? 1e-10 : 1e-8;
  if (epsilon < 1e-6) return is_only_evidence ? 1e-5 : 1e-3;
  return is_only_evidence ? 4 * epsilon : std::max(8 * epsilon, 0.03);
}

bool agrees(double error, double scale, double tolerance) {
  return std::isfinite(scale) && error <= tolerance * scale;
}

}  // namespace vramgov
