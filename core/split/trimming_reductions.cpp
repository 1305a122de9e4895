#include <algorithm>
#include <numeric>

#include "split/trimming_rules.h"

namespace vramgov::trimming {
namespace {

// The rule for the line through a cell, along a position.
using LineRule = std::function<Fact(const AbstractTensor&, int cell, int position)>;

// Whether the line is sure to have a kept element for which `holds` is true.
bool has_kept(const AbstractTensor& tensor, int cell, int position,
              const std::function<bool(const Fact&)>& holds) {
  const Position& along = tensor.positions[position];
  const Line line = line_at(tensor, cell, position);
  if (along.extra >= 0 && (holds(line[kFirst]) || holds(line[kKept]))) return true;
  for (int k = 0; k < std::ssize(tensor.positions); ++k) {
    const Region region = region_of(cell, k);
    if (k == position || !tensor.positions[k].is_like(along) || region == kTail ||
        (region == kFirst && along.extra < 0)) {
      continue;
    }
    const int diagonal = with_region(with_region(cell, k, kDiagonal), position, kDiagonal);
    if (holds(line[kFirst]) || (tensor.positions.size() == 2 && holds(tensor.cells[diagonal]))) {
      return true;
    }
  }
  return false;
}

// Whether the tail's scores are too low to count in a softmax or a maximum.
bool tail_is_masked(const AbstractTensor& tensor, int cell, int position) {
  const Fact tail = line_at(tensor, cell, position)[kTail];
  const auto is_moderate = [](const Fact& fact) { return !fact.extreme; };
  return tail.value.is(-kInfinity) ||
         (tail.is_masked() && has_kept(tensor, cell, position, is_moderate));
}

// The kept elements decide, if the tail `is_neutral`.
Fact from_kept(const Fact& result, const Line& line, bool is_neutral) {
  const Fact kept = depending_on(result, line[kKept]);
  return is_neutral ? kept : depending_on(function_of(kept), unstable());
}

Fact sum_of_some(const Fact& term) {
  if (term.is_zero()) return term;
  Fact sum = depending_on(between(term.value.low >= 0 ? 0 : -kInfinity, kInfinity), term);
  sum.extreme = false;
  return sum;
}

Fact sum_of_line(const AbstractTensor& tensor, int cell, int position) {
  const Position& along = tensor.positions[position];
  const Line line = line_at(tensor, cell, position);
  Fact sum = sum_of_some(line[kKept]);
  if (line[kKept].value.is_within(0, 1) && along.extra >= 0 && !sum.is_zero()) {
    const auto extra = static_cast<double>(along.extra);
    sum.value.low = line[kFirst].value.low;
    sum.axis = along.axis;
    sum.past_length = {line[kKept].value.is(1) ? extra : -kInfinity, extra};
  }
  return from_kept(sum, line, line[kTail].is_zero());
}

Fact log_of_sum(const AbstractTensor& tensor, int cell, int position) {
  return from_kept({}, line_at(tensor, cell, position), tail_is_masked(tensor, cell, position));
}

// A tie would share the gradient, so it is allowed only `with_ties`.
bool tail_is_not_largest(const AbstractTensor& tensor, int cell, int position, bool with_ties) {
  const double tail = line_at(tensor, cell, position)[kTail].value.high;
  return tail_is_masked(tensor, cell, position) ||
         has_kept(tensor, cell, position, [&](const Fact& fact) {
           return tail < fact.value.low || (with_ties && tail == fact.value.low);
         });
}

Fact index_of_largest(const AbstractTensor& tensor, int cell, int position) {
  const Position& along = tensor.positions[position];
  Fact index = between(0, kInfinity);
  index.axis = along.axis;
  index.past_length.high = static_cast<double>(along.extra - 1);
  // Of equal elements the first wins.
  const bool is_kept = along.extra >= 0 && tail_is_not_largest(tensor, cell, position, true);
  return from_kept(index, line_at(tensor, cell, position), is_kept);
}

AbstractTensor reduce_dims(AbstractTensor tensor, const std::vector<int>& dims,
                           const LineRule& over_line,
                           const std::function<Fact(const Fact&)>& over_others) {
  const auto is_reduced = [&](int dim) { return std::ranges::count(dims, dim) > 0; };
  std::int64_t others = 1;  // how many elements meet, beside those along positions
  bool is_known = true;
  for (const int dim : dims) {
    is_known = is_known && !tensor.has_unknown_size(dim);
    others *= tensor.shape[dim].front();
  }
  for (int k = static_cast<int>(tensor.positions.size()) - 1; k >= 0; --k) {
    if (!is_reduced(tensor.positions[k].dim)) continue;
    others /= tensor.positions[k].count.front();
    tensor = remove_position(tensor, k, [&](int cell) { return over_line(tensor, cell, k); });
  }
  tensor = map_cells({tensor}, [&](std::span<const Fact> facts) {
    Fact fact = facts[0];
    fact.ramp.reset();
    if (!is_known) return depending_on(over_others(fact), unstable());
    return others == 1 ? fact : over_others(fact);
  });
  if (tensor.rows && is_reduced(tensor.rows->dim)) forget_rows(tensor);
  for (const int dim : dims) std::ranges::fill(tensor.shape[dim], 1);
  return tensor;
}

Fact one_of_them(const Fact& fact) { return fact; }

AbstractTensor largest(AbstractTensor tensor, const std::vector<int>& dims, bool with_ties) {
  const auto over_line = [&](const AbstractTensor& input, int cell, int position) {
    const Line line = line_at(input, cell, position);
    return from_kept(line[kKept], line, tail_is_not_largest(input, cell, position, with_ties));
  };
  return reduce_dims(std::move(tensor), dims, over_line, one_of_them);
}

AbstractTensor each_cell(const AbstractTensor& tensor, Fact (*rule)(const Fact&)) {
  return map_cells({tensor}, [&](std::span<const Fact> facts) { return rule(facts[0]); });
}

AbstractTensor running_sum(AbstractTensor tensor, int dim) {
  const int position = tensor.position_of(dim);
  if (position < 0 && tensor.rows && tensor.rows->dim == dim) forget_rows(tensor);
  tensor = each_cell(tensor, sum_of_some);
  if (position < 0) return tensor;
  map_lines(tensor, position, [](const Line& line) {
    return Line{line[kKept], either(line[kKept], line[kTail]), line[kFirst], line[kKept]};
  });
  return tensor;
}

std::vector<int> dims_of(const AbstractCall& call, const AbstractTensor& input) {
  std::vector<int> dims;
  for (const char* option : {"dim", "dims"}) {
    const auto found = call.op.options.find(option);
    if (found == call.op.options.end() || input.rank() == 0) continue;
    for (const std::int64_t dim : found->second) dims.push_back(input.wrap(dim));
  }
  if (dims.empty()) {
    dims.resize(input.rank());
    std::iota(dims.begin(), dims.end(), 0);
  }
  std::ranges::sort(dims, std::greater{});
  return dims;
}

std::vector<AbstractTensor> extremes(const AbstractCall& call, AbstractTensor input,
                                     const std::vector<int>& dims) {
  const bool is_minimum = call.is("min amin argmin");
  if (is_minimum) input = each_cell(input, negated);
  // An index into several dimensions counts the padding.
  const bool is_index = call.is("argmax argmin");
  if (is_index && dims.size() > 1) return {mix_along(input, dims)};
  const AbstractTensor indices = reduce_dims(input, dims, index_of_largest, function_of);
  if (is_index) return {indices};
  const bool with_ties = call.outputs.size() > 1 || call.outputs[0].number != Number::kFloating;
  const AbstractTensor values = largest(input, dims, with_ties);
  return {is_minimum ? each_cell(values, negated) : values, indices};
}

std::vector<AbstractTensor> with_kept_dims(const AbstractCall& call, const AbstractTensor& input,
                                           const std::vector<int>& dims) {
  if (call.is("sum nansum")) return {sum_over(input, dims)};
  if (call.is("count_nonzero")) return {sum_over(each_cell(input, truth), dims)};
  if (call.is("any")) return {largest(each_cell(input, truth), dims, true)};
  if (call.is("all")) {
    return {each_cell(largest(each_cell(input, logical_not), dims, true), logical_not)};
  }
  if (call.is("max amax argmax min amin argmin")) return extremes(call, input, dims);
  if (call.is("logsumexp")) return {reduce_dims(input, dims, log_of_sum, function_of)};
  if (dims.size() == 1 && call.is("cumsum")) return {running_sum(input, dims[0])};
  if (dims.size() == 1 && call.is("_softmax _safe_softmax _log_softmax")) {
    return {softmax(input, dims[0], call.is("_log_softmax"))};
  }
  AbstractTensor mixed = mix_along(map_cells(call.inputs, any_function), dims);
  // The mean of zeros is zero.
  if (call.is("mean")) mixed = sum_over(input, dims);
  return std::vector(call.outputs.size(), mixed);
}

}  // namespace

AbstractTensor sum_over(AbstractTensor tensor, const std::vector<int>& dims) {
  return reduce_dims(std::move(tensor), dims, sum_of_line, sum_of_some);
}

AbstractTensor matmul(const AbstractTensor& left, const AbstractTensor& right) {
  const AbstractTensor terms =
      map_cells({unsqueeze(left, left.rank()), unsqueeze(right, right.rank() - 2)},
                [](std::span<const Fact> facts) { return times(facts[0], facts[1]); });
  const int inner = terms.rank() - 2;
  return squeeze(sum_over(terms, {inner}), inner);
}

AbstractTensor softmax(AbstractTensor tensor, int dim, bool logarithm) {
  const int position = tensor.position_of(dim);
  if (position < 0) return mix_along(std::move(tensor), {dim});
  AbstractTensor result = each_cell(tensor, function_of);
  for (int cell = 0; cell < std::ssize(tensor.cells); ++cell) {
    const bool is_masked = tail_is_masked(tensor, cell, position);
    const Region region = region_of(cell, position);
    Fact weight = from_kept({}, line_at(tensor, cell, position), is_masked);
    weight.extreme = logarithm && tensor.cells[cell].extreme;
    if (region == kTail && is_masked && !logarithm) {
      weight = exactly(0);
    } else if (region == kTail || (region == kFirst && tensor.positions[position].extra < 0)) {
      weight = depending_on(weight, tensor.cells[cell]);
    }
    result.cells[cell] = weight;
  }
  return result;
}

AbstractTensor mix_along(AbstractTensor tensor, const std::vector<int>& dims) {
  for (const int dim : dims) {
    if (varies(tensor.shape.at(dim))) throw NoRule{};
    if (tensor.rows && tensor.rows->dim == dim) forget_rows(tensor);
  }
  return each_cell(tensor, function_of);
}

std::vector<AbstractTensor> along_dims(const AbstractCall& call) {
  const AbstractTensor& input = call.inputs.at(0);
  const std::vector<int> dims = dims_of(call, input);
  std::vector<AbstractTensor> results = with_kept_dims(call, input, dims);
  if (std::ssize(call.shape()) == input.rank()) return results;
  for (AbstractTensor& result : results) {
    for (const int dim : dims) result = squeeze(result, dim);
  }
  return results;
}

AbstractTensor attention(const AbstractCall& call) {
  // Only stability matters, so a query or a key stands for all of its features.
  const auto per_position = [&](std::string_view argument) {
    const AbstractTensor tensor = call.operand(argument);
    return squeeze(mix_along(tensor, {tensor.rank() - 1}), tensor.rank() - 1);
  };
  const AbstractTensor query = per_position("query");
  const int last = query.rank();
  AbstractTensor scores =
      map_cells({unsqueeze(query, last), unsqueeze(per_position("key"), last - 1)}, any_function);
  for (Fact& score : scores.cells) score.extreme = false;
  const AbstractTensor hidden = uniform({}, exactly(-kInfinity));
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    const Argument& argument = call.op.inputs[i];
    if (argument.name == "query" || argument.name == "key" || argument.name == "value") continue;
    if (argument.name != "attn_mask" && argument.name != "attn_bias") throw NoRule{};
    scores = argument.tensor.number == Number::kBool ? where(call.inputs[i], scores, hidden)
                                                     : add_tensors(scores, call.inputs[i]);
  }
  if (call.op.option("is_causal", 0) != 0) {
    // Kernels differ in where they put the diagonal of a matrix that is not square.
    if (scores.shape[last] != scores.shape[last - 1]) throw NoRule{};
    scores = where(below_diagonal(scores.shape, 1, call.dimensions), scores, hidden);
  }
  return matmul(softmax(scores, last, false), call.operand("value"));
}

std::vector<AbstractTensor> nll_loss(const AbstractCall& call) {
  const AbstractTensor input = call.operand("self");
  const int classes = input.rank() > 1 ? 1 : 0;
  const Fact ignored = exactly(static_cast<double>(call.op.option("ignore_index", -100)));
  const Fact class_weight = call.find("weight") ? call.find("weight")->summary() : Fact{};
  const AbstractTensor weights = map_cells({call.operand("target")}, [&](auto facts) {
    const Fact weight = depending_on(function_of(class_weight), facts[0]);
    return choose(equal(facts[0], ignored), exactly(0), weight);
  });
  const AbstractTensor losses = map_cells({squeeze(mix_along(input, {classes}), classes), weights},
                                          [](auto facts) { return times(facts[0], facts[1]); });
  if (call.op.option("reduction", 1) == 0) return {losses};
  std::vector<int> dims(losses.rank());
  std::iota(dims.begin(), dims.end(), 0);
  const Fact total_weight = sum_over(weights, dims).summary();
  return {uniform({}, depending_on(sum_over(losses, dims).summary(), total_weight)),
          uniform({}, total_weight)};
}

}  // namespace vramgov::trimming
