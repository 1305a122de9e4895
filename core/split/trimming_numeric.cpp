#include "split/trimming_numeric.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "split/agreement.h"
#include "split/operators.h"

namespace vramgov {
namespace {

bool averages_padding(const Operator& wide, const Operator& narrow) {
  const Family family = family_of(wide);
  const bool averages =
      family == Family::kMean || (family == Family::kLoss && wide.option("reduction", 1) == 1);
  return averages && wide.inputs.at(0).tensor.elements() * narrow.outputs.at(0).elements() !=
                         narrow.inputs.at(0).tensor.elements() * wide.outputs.at(0).elements();
}

bool same_values(const Operator& wide, const Operator& narrow, std::size_t output,
                 double tolerance) {
  if (wide.outputs[output].sizes != narrow.outputs[output].sizes) return true;
  const double left = wide.norms.at(output);
  const double right = narrow.norms.at(output);
  if (!std::isfinite(left) && !std::isfinite(right)) return true;
  return agrees(std::abs(left - right), left + 1e-3, tolerance);
}

}  // namespace

bool ignores_padding(const Trace& wide, const Trace& narrow, double tolerance) {
  if (first_difference(wide, narrow)) return false;
  std::unordered_set<std::uint64_t> needed;
  for (const TensorView& output : wide.outputs) needed.insert(output.storage);

  for (auto index = std::ssize(wide.operators) - 1; index >= 0; --index) {
    const Operator& op = wide.operators[index];
    const Operator& twin = narrow.operators[index];
    const bool is_factory = family_of(op) == Family::kFactory;  // and may be uninitialised
    bool reached = std::ranges::any_of(op.inputs, [&](const Argument& input) {
      return input.written && needed.contains(input.tensor.storage);
    });
    for (std::size_t i = 0; i < op.outputs.size(); ++i) {
      if (needed.erase(op.outputs[i].storage) == 0) continue;
      reached = true;
      if (!is_factory && !same_values(op, twin, i, tolerance)) return false;
    }
    if (!reached || is_factory) continue;
    const bool computes = !op.outputs.empty() && op.outputs[0].number == Number::kFloating;
    if (computes && !is_range(op) && op.scalars != twin.scalars) return false;
    if (averages_padding(op, twin)) return false;
    for (const Argument& input : op.inputs) needed.insert(input.tensor.storage);
  }
  return true;
}

}  // namespace vramgov
