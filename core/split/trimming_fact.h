// What the proof of trimming knows about a set of elements, and arithmetic on that.
#pragma once

#include <limits>
#include <optional>
#include <span>

namespace vramgov::trimming {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
// An attention score with this much taken off has no weight in a softmax.
inline constexpr double kMaskingOffset = 1e4;

struct Interval {
  double low = -kInfinity;
  double high = kInfinity;

  bool is_exact() const { return low == high; }
  bool is(double number) const { return low == number && high == number; }
  bool is_within(double least, double most) const { return low >= least && high <= most; }
};

// The element is its own index along a position, plus `offset`.
struct Ramp {
  int position = 0;
  double offset = 0;
  bool operator==(const Ramp&) const = default;
};

struct Fact {
  static constexpr int kStable = -1;
  static constexpr int kThisCall = -2;

  Interval value;
  int axis = -1;         // whose length `past_length` refers to, if any
  Interval past_length;  // the value, less the length of the element's row
  std::optional<Ramp> ramp;
  bool extreme = false;   // whether it may be a masking offset; other numbers count as moderate
  int culprit = kStable;  // the call that made it depend on the width

  bool is_stable() const { return culprit == kStable; }
  bool is_zero() const { return value.is(0); }
  bool is_true() const { return value.low > 0 || value.high < 0; }
  bool is_masked() const { return value.high <= -kMaskingOffset; }
};

Fact between(double low, double high);
Fact exactly(double number);
Fact unstable();

// A Python number. Only whole ones are taken exactly, so that a schedule does not void the proof.
Fact literal(double number);

// `result`, as computed from `input` among others.
Fact depending_on(Fact result, const Fact& input);
// Any number that is computed from `input`.
Fact function_of(const Fact& input);
Fact any_function(std::span<const Fact> inputs);

// One of the two, whatever the width.
Fact either(const Fact& left, const Fact& right);
// One of the two, and the width decides which.
Fact either_by_width(const Fact& left, const Fact& right);

Fact plus(const Fact& left, const Fact& right);
// For floating-point numbers, of which an unknown one is too small to undo a masking offset.
Fact plus_scores(const Fact& left, const Fact& right);
Fact minus(const Fact& left, const Fact& right);
Fact negated(const Fact& fact);
Fact times(const Fact& left, const Fact& right);
Fact divided(const Fact& left, const Fact& right);
Fact less(const Fact& left, const Fact& right);
Fact equal(const Fact& left, const Fact& right);
Fact truth(const Fact& fact);
Fact logical_not(const Fact& fact);
Fact choose(const Fact& condition, const Fact& if_true, const Fact& if_false);

}  // namespace vramgov::trimming
