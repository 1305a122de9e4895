#include "step/policy.h"

#include <string>

#include "base/error.h"

namespace vramgov {

void validate(const Policy& policy) {
  const std::string smallest = std::to_string(policy.min_micro_batch);
  if (policy.min_micro_batch < 1) {
    throw InvalidInput("min_micro_batch must be at least 1, not " + smallest + ".");
  }
  if (policy.max_micro_batch && *policy.max_micro_batch < policy.min_micro_batch) {
    throw InvalidInput("max_micro_batch (" + std::to_string(*policy.max_micro_batch) +
                       ") is below min_micro_batch (" + smallest + ").");
  }
}

}  // namespace vramgov
