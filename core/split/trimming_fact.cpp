#include "split/trimming_fact.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace vramgov::trimming {
namespace {

constexpr double kLargestWhole = 0x1p53;

Interval hull(Interval left, Interval right) {
  return {std::min(left.low, right.low), std::max(left.high, right.high)};
}

Interval interval_sum(Interval left, Interval right) {
  const Interval sum{left.low + right.low, left.high + right.high};
  return std::isnan(sum.low) || std::isnan(sum.high) ? Interval{} : sum;
}

Interval opposite(Interval interval) { return {-interval.high, -interval.low}; }

Interval interval_product(Interval left, Interval right) {
  Interval product{kInfinity, -kInfinity};
  for (const double first : {left.low, left.high}) {
    for (const double second : {right.low, right.high}) {
      const double corner = first == 0 || second == 0 ? 0 : first * second;
      product = hull(product, {corner, corner});
    }
  }
  return product;
}

// The tightest bounds on left - right.
Interval difference(const Fact& left, const Fact& right) {
  if (left.ramp && right.ramp && left.ramp->position == right.ramp->position) {
    const double gap = left.ramp->offset - right.ramp->offset;
    return {gap, gap};
  }
  const Interval gap = interval_sum(left.value, opposite(right.value));
  if (left.axis < 0 || left.axis != right.axis) return gap;
  const Interval other = interval_sum(left.past_length, opposite(right.past_length));
  return {std::max(gap.low, other.low), std::min(gap.high, other.high)};
}

Fact computed(Interval value, const Fact& left, const Fact& right) {
  return depending_on(depending_on(between(value.low, value.high), left), right);
}

Fact decided(bool is_true, bool is_false, const Fact& left, const Fact& right) {
  return computed({is_true ? 1.0 : 0.0, is_false ? 0.0 : 1.0}, left, right);
}

}  // namespace

Fact between(double low, double high) {
  Fact fact;
  fact.value = {low, high};
  return fact;
}

Fact exactly(double number) {
  if (std::isnan(number)) return {};
  Fact fact = between(number, number);
  fact.extreme = std::abs(number) >= kMaskingOffset;
  return fact;
}

Fact unstable() {
  Fact fact;
  fact.culprit = Fact::kThisCall;
  return fact;
}

Fact literal(double number) {
  const double size = std::abs(number);
  if (!std::isfinite(size) || (size < kLargestWhole && size == std::floor(size))) {
    return exactly(number);
  }
  Fact fact = between(size < kMaskingOffset ? 0 : kMaskingOffset, kInfinity);
  fact.extreme = size >= kMaskingOffset;
  return number < 0 ? negated(fact) : fact;
}

Fact depending_on(Fact result, const Fact& input) {
  if (result.is_stable()) result.culprit = input.culprit;
  if (result.value.is_exact()) result.culprit = Fact::kStable;
  const bool moderate = result.value.low > -kMaskingOffset && result.value.high < kMaskingOffset;
  result.extreme = !moderate && (result.extreme || input.extreme);
  return result;
}

Fact function_of(const Fact& input) { return depending_on({}, input); }

Fact any_function(std::span<const Fact> inputs) {
  return std::accumulate(inputs.begin(), inputs.end(), Fact{}, depending_on);
}

Fact either(const Fact& left, const Fact& right) {
  Fact result = computed(hull(left.value, right.value), left, right);
  if (left.axis == right.axis) {
    result.axis = left.axis;
    result.past_length = hull(left.past_length, right.past_length);
  }
  return result;
}

Fact either_by_width(const Fact& left, const Fact& right) {
  return depending_on(either(left, right), unstable());
}

Fact plus(const Fact& left, const Fact& right) {
  Fact result = computed(interval_sum(left.value, right.value), left, right);
  for (const auto& [base, step] : {std::pair(&left, &right), std::pair(&right, &left)}) {
    if (base->axis >= 0 && step->axis < 0) {
      result.axis = base->axis;
      result.past_length = interval_sum(base->past_length, step->value);
    }
    if (base->ramp && step->value.is_exact()) {
      result.ramp = Ramp{base->ramp->position, base->ramp->offset + step->value.low};
    }
  }
  return result;
}

Fact plus_scores(const Fact& left, const Fact& right) {
  for (const auto& [offset, score] : {std::pair(&left, &right), std::pair(&right, &left)}) {
    const bool is_moderate = score->value.low < kMaskingOffset && !score->ramp && score->axis < 0;
    if (offset->is_masked() && is_moderate && score->value.high == kInfinity) {
      return computed({-kInfinity, offset->value.high}, left, right);
    }
  }
  return plus(left, right);
}

Fact minus(const Fact& left, const Fact& right) {
  Fact result = plus(left, negated(right));
  if (right.ramp || right.axis >= 0) result.value = difference(left, right);
  return depending_on(result, {});
}

Fact negated(const Fact& fact) { return computed(opposite(fact.value), fact, {}); }

Fact times(const Fact& left, const Fact& right) {
  if (left.value.is(1)) return right;
  if (right.value.is(1)) return left;
  return computed(interval_product(left.value, right.value), left, right);
}

Fact divided(const Fact& left, const Fact& right) {
  if (left.is_zero() || (left.value.is(-kInfinity) && right.value.low >= 0)) return left;
  if (!right.value.is_exact() || right.is_zero()) return computed({}, left, right);
  return times(left, exactly(1 / right.value.low));
}

Fact less(const Fact& left, const Fact& right) {
  const Interval gap = difference(left, right);
  return decided(gap.high < 0, gap.low >= 0, left, right);
}

Fact equal(const Fact& left, const Fact& right) {
  const Interval gap = difference(left, right);
  return decided(gap.is(0), gap.low > 0 || gap.high < 0, left, right);
}

Fact truth(const Fact& fact) { return decided(fact.is_true(), fact.is_zero(), fact, {}); }

Fact logical_not(const Fact& fact) { return decided(fact.is_zero(), fact.is_true(), fact, {}); }

Fact choose(const Fact& condition, const Fact& if_true, const Fact& if_false) {
  if (condition.is_stable() && condition.is_true()) return if_true;
  if (condition.is_zero()) return if_false;
  return depending_on(either(if_true, if_false), condition);
}

}  // namespace vramgov::trimming
