#include <algorithm>

#include "savings/problem.h"

namespace vramgov::plan {

std::vector<Bytes> moments_of(const Problem& problem, const Choices& choices) {
  // How each moment differs from the one before it.
  std::vector<Bytes> changes(problem.base_bytes.size());
  for (std::size_t at = 0; at < problem.knobs.size(); ++at) {
    const Knob& knob = problem.knobs[at];
    const Option& option = knob.options.at(choices.at(at));
    const int back = problem.backward_moment(knob.place);
    changes[0] += option.before;
    changes[knob.place] += option.forward - option.before;
    changes[knob.place + 1] += option.between - option.forward;
    changes[back] += option.backward - option.between;
    changes[back + 1] += option.after - option.backward;
    changes.back() += option.update;
  }
  std::vector<Bytes> moments = problem.base_bytes;
  Bytes bytes = 0;
  for (std::size_t moment = 0; moment < moments.size(); ++moment) {
    bytes += changes[moment];
    moments[moment] += bytes;
  }
  return moments;
}

Outcome validate(const Problem& problem, const Choices& choices) {
  const std::vector<Bytes> moments = moments_of(problem, choices);
  const auto peak = std::ranges::max_element(moments);
  Outcome outcome{.peak_bytes = *peak, .peak_moment = static_cast<int>(peak - moments.begin())};
  for (std::size_t at = 0; at < problem.knobs.size(); ++at) {
    const Option& option = problem.knobs[at].options[choices[at]];
    outcome.seconds += option.seconds;
    outcome.lower_bytes += option.lower;
  }
  outcome.fits = outcome.peak_bytes <= problem.budget_bytes &&
                 outcome.lower_bytes <= problem.lower_budget_bytes;
  return outcome;
}

}  // namespace vramgov::plan
