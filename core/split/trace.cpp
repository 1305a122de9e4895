#include "split/trace.h"

#include <algorithm>

namespace vramgov {

std::optional<int> first_difference(const Trace& left, const Trace& right) {
  const auto [here, there] = std::ranges::mismatch(
      left.operators, right.operators, [](const Operator& one, const Operator& other) {
        return one.name == other.name && one.inputs.size() == other.inputs.size() &&
               one.outputs.size() == other.outputs.size();
      });
  if (here != left.operators.end()) return here - left.operators.begin();
  const bool alike = there == right.operators.end() && left.batch.size() == right.batch.size() &&
                     left.outputs.size() == right.outputs.size() &&
                     left.kept.size() == right.kept.size() &&
                     left.votes.size() == right.votes.size();
  return alike ? std::nullopt : std::optional(-1);
}

}  // namespace vramgov
