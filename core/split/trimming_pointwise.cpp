#include <algorithm>
#include <cmath>

#include "split/trimming_rules.h"

namespace vramgov::trimming {
namespace {

using Facts = std::span<const Fact>;

// A zero that does not come from the padding is a coefficient, which may not stay zero.
AbstractTensor coefficient(const AbstractCall& call, std::string_view argument) {
  AbstractTensor tensor = call.operand(argument);
  const bool is_whole_sum = call.is("add sub rsub") && call.outputs[0].number != Number::kFloating;
  if (tensor.positions.empty() && tensor.cells[0].is_zero() && !is_whole_sum) tensor.cells = {{}};
  return tensor;
}

AbstractTensor binary(const AbstractTensor& left, const AbstractTensor& right,
                      const std::function<Fact(const Fact&, const Fact&)>& rule) {
  return map_cells({left, right}, [&](Facts facts) { return rule(facts[0], facts[1]); });
}

AbstractTensor unary(const AbstractTensor& input, const std::function<Fact(const Fact&)>& rule) {
  return map_cells({input}, [&](Facts facts) { return rule(facts[0]); });
}

Fact both(const Fact& left, const Fact& right) { return times(truth(left), truth(right)); }

Fact at_least_one(const Fact& left, const Fact& right) {
  return logical_not(both(logical_not(left), logical_not(right)));
}

// The fact after rounding to a type.
Fact stored_as(const Strided& type, Fact fact) {
  if (type.number == Number::kBool) return truth(fact);
  constexpr double kExactInEveryType = 127;
  const Interval value = fact.value;
  const bool is_whole = std::floor(value.low) == value.low && std::floor(value.high) == value.high;
  const bool is_floating = type.number == Number::kFloating;
  if (type.element_bytes >= 4) return is_floating || is_whole ? fact : function_of(fact);
  if (is_whole && value.is_within(0, kExactInEveryType)) {
    return depending_on(between(value.low, value.high), fact);
  }
  if (!is_floating || type.element_bytes == 1 || !fact.is_masked()) return function_of(fact);
  return depending_on(between(-kInfinity, value.is(-kInfinity) ? -kInfinity : -kMaskingOffset),
                      fact);
}

AbstractTensor arithmetic(const AbstractCall& call) {
  AbstractTensor left = coefficient(call, "self");
  AbstractTensor right = coefficient(call, "other");
  if (call.is("mul")) return binary(left, right, times);
  if (call.is("div")) return binary(left, right, divided);
  if (call.is("rsub")) std::swap(left, right);
  if (call.number("alpha", 1) != 1) right = binary(right, uniform({}, {}), times);
  const bool is_sum = call.is("add");
  if (call.outputs[0].number != Number::kFloating)
    return binary(left, right, is_sum ? plus : minus);
  return add_tensors(left, is_sum ? right : unary(right, negated));
}

AbstractTensor comparison(const AbstractCall& call) {
  const bool swapped = call.is("gt le");
  const AbstractTensor result =
      binary(call.operand(swapped ? "other" : "self"), call.operand(swapped ? "self" : "other"),
             call.is("eq ne") ? equal : less);
  return call.is("ne ge le") ? unary(result, logical_not) : result;
}

bool keeps_zero(const AbstractCall& call) {
  return call.is("abs sqrt square relu tanh gelu silu native_dropout") ||
         (call.is("pow") && call.number("exponent", 0) > 0);
}

AbstractTensor before_rounding(const AbstractCall& call) {
  const bool on_truths = call.outputs[0].number == Number::kBool;
  if (call.is("clone _to_copy")) return call.operand("self");
  if (call.is("copy")) return call.operand("src");
  if (call.is("fill")) return call.operand("value");
  if (call.is("zero")) return uniform({}, exactly(0));
  if (call.is("where")) {
    return where(call.operand("condition"), call.operand("self"), call.operand("other"));
  }
  if (call.is("masked_fill")) {
    return where(call.operand("mask"), call.operand("value"), call.operand("self"));
  }
  if (call.is("add sub rsub mul div") && !call.op.options.contains("rounding_mode")) {
    return arithmetic(call);
  }
  if (call.is("eq ne lt le gt ge")) return comparison(call);
  if (on_truths && call.is("logical_and bitwise_and __and__ __iand__")) {
    return binary(call.operand("self"), call.operand("other"), both);
  }
  if (on_truths && call.is("logical_or bitwise_or __or__ __ior__")) {
    return binary(call.operand("self"), call.operand("other"), at_least_one);
  }
  if (on_truths && call.is("logical_not bitwise_not")) {
    return unary(call.operand("self"), logical_not);
  }
  if (call.is("neg")) return unary(call.operand("self"), negated);

  // These draw into a tensor without reading it.
  const bool overwrites = call.is("bernoulli uniform normal") && call.op.inputs.at(0).written;
  const bool zero_stays = keeps_zero(call);
  const bool is_exponential = call.is("exp");
  return map_cells(call.inputs, [&](Facts facts) {
    if ((zero_stays && facts[0].is_zero()) || (is_exponential && facts[0].is_masked())) {
      return exactly(0);
    }
    return any_function(facts.subspan(overwrites ? 1 : 0));
  });
}

}  // namespace

AbstractTensor pointwise(const AbstractCall& call) {
  const AbstractTensor exact = align({before_rounding(call), uniform(call.shape(), {})}).front();
  return rounded(call.outputs.at(0), exact);
}

AbstractTensor rounded(const Strided& type, const AbstractTensor& tensor) {
  AbstractTensor result = unary(tensor, [&](const Fact& fact) { return stored_as(type, fact); });
  if (type.element_bytes >= 4) result.rows = tensor.rows;
  return result;
}

AbstractTensor add_tensors(const AbstractTensor& left, const AbstractTensor& right) {
  return binary(left, right, plus_scores);
}

AbstractTensor where(const AbstractTensor& condition, const AbstractTensor& if_true,
                     const AbstractTensor& if_false) {
  return map_cells({condition, if_true, if_false},
                   [](Facts facts) { return choose(facts[0], facts[1], facts[2]); });
}

AbstractTensor below_diagonal(const Shape& shape, double limit, const Dimensions& dimensions) {
  const auto indices = [&](const Extent& size, double offset) {
    AbstractTensor tensor = uniform({size}, varies(size) ? unstable() : Fact{});
    find_positions(tensor, dimensions);
    if (!tensor.positions.empty()) set_ramp(tensor, 0, offset);
    return tensor;
  };
  return binary(indices(shape.back(), 0), unsqueeze(indices(shape.end()[-2], limit), 1), less);
}

}  // namespace vramgov::trimming
