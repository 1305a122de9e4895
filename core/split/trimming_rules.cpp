#include "split/trimming_rules.h"

#include <algorithm>
#include <numeric>

#include "split/operators.h"

namespace vramgov::trimming {
namespace {

std::vector<int> dims_from(int first, int rank) {
  std::vector<int> dims(std::max(rank - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

AbstractTensor factory(const AbstractCall& call) {
  Fact fact;  // random
  if (call.op.name.find("empty") != std::string::npos) fact = unstable();
  if (call.op.name.find("zero") != std::string::npos) fact = exactly(0);
  if (call.op.name.find("ones") != std::string::npos) fact = exactly(1);
  for (const char* argument : {"fill_value", "s"}) {
    if (call.literals.numbers.contains(argument)) fact = literal(call.number(argument, 0));
  }
  if (call.is("full_like new_full full") && call.find("fill_value") != nullptr) throw NoRule{};
  AbstractTensor result = uniform(call.shape(), fact);
  if (call.op.name.ends_with("_like")) {
    result = map_cells({call.inputs.at(0)}, [&](auto) { return fact; });
  }
  // All rows are alike, so it is never wrong to take a dimension for theirs.
  if (!result.rows && result.rank() > 1 && result.shape[0] == call.dimensions.samples) {
    result.rows = Coordinate{0, call.dimensions.constant(1), result.shape[0], std::nullopt};
  }
  return rounded(call.outputs.at(0), result);
}

AbstractTensor counting(const AbstractCall& call) {
  AbstractTensor result = uniform(call.shape(), {});
  find_positions(result, call.dimensions);
  const double start = call.number("start", 0);
  if (call.number("step", 1) != 1 || !literal(start).value.is_exact()) return result;
  if (!result.positions.empty()) set_ramp(result, 0, start);
  if (result.shape[0] == call.dimensions.samples) {
    result.rows = Coordinate{0, call.dimensions.constant(1), result.shape[0], start};
  }
  return rounded(call.outputs.at(0), result);
}

AbstractTensor joined(const AbstractCall& call) {
  const int rank = static_cast<int>(call.shape().size());
  const int dim = static_cast<int>((call.op.option("dim", 0) + rank) % rank);
  std::vector<AbstractTensor> parts;
  for (const AbstractTensor& part : call.inputs) {
    const auto is_empty = [](const Extent& size) { return is_always(size, 0); };
    if (std::ranges::any_of(part.shape, is_empty)) continue;
    parts.push_back(call.is("stack") ? unsqueeze(part, dim) : part);
    if (part.rank() == 0) parts.back().shape = {call.dimensions.constant(1)};
  }
  if (parts.empty()) throw NoRule{};
  return rounded(call.outputs.at(0), concatenate(std::move(parts), dim));
}

AbstractTensor repeated(const AbstractCall& call) {
  AbstractTensor result = call.inputs.at(0);
  while (result.rank() > 0 && result.rank() < std::ssize(call.shape())) {
    result = unsqueeze(result, 0);
  }
  for (int dim = 0; dim < result.rank(); ++dim) {
    if (result.shape[dim] != call.shape()[dim] && !is_always(result.shape[dim], 1)) {
      if (varies(call.shape()[dim])) throw NoRule{};
      result = mix_along(std::move(result), {dim});
    }
  }
  return result;
}

AbstractTensor matrix_product(const AbstractCall& call) {
  if (call.is("_addmm_activation")) throw NoRule{};
  AbstractTensor left = call.inputs.at(call.inputs.size() - 2);
  AbstractTensor right = call.inputs.back();
  const bool left_is_vector = left.rank() == 1;
  const bool right_is_vector = right.rank() == 1;
  AbstractTensor result = matmul(left_is_vector ? unsqueeze(left, 0) : left,
                                 right_is_vector ? unsqueeze(right, 1) : right);
  if (right_is_vector) result = squeeze(result, 1);
  if (left_is_vector) result = squeeze(result, 0);
  if (call.inputs.size() == 3 && call.number("beta", 1) != 1) {
    return map_cells({result, call.inputs[0]}, any_function);
  }
  if (call.number("alpha", 1) != 1) result = map_cells({result}, any_function);
  if (call.inputs.size() == 3) result = add_tensors(result, call.inputs[0]);
  return rounded(call.outputs.at(0), result);
}

// `linear`, with a weight that is packed.
AbstractTensor quantized_product(const AbstractCall& call) {
  const AbstractTensor& input = call.inputs.at(0);
  Fact weights;
  for (const AbstractTensor& other : std::span(call.inputs).subspan(1)) {
    if (other.rows || std::ranges::any_of(other.shape, varies)) throw NoRule{};
    weights = depending_on(weights, other.summary());
  }
  if (varies(input.shape.back())) throw NoRule{};
  AbstractTensor result =
      mix_along(map_cells({input, uniform({}, weights)}, any_function), {input.rank() - 1});
  result.shape = call.shape();
  return result;
}

AbstractTensor triangle(const AbstractCall& call) {
  const auto diagonal = static_cast<double>(call.op.option("diagonal", 0));
  const AbstractTensor zero = uniform({}, exactly(0));
  const AbstractTensor& input = call.inputs.at(0);
  if (call.is("tril")) {
    return where(below_diagonal(input.shape, diagonal + 1, call.dimensions), input, zero);
  }
  return where(below_diagonal(input.shape, diagonal, call.dimensions), zero, input);
}

// `tensor[mask] = number`
AbstractTensor masked_assignment(const AbstractCall& call) {
  const AbstractTensor& target = call.inputs.at(0);
  const Argument& index = call.op.inputs.at(1);
  if (call.inputs.size() != 3 || index.tensor.number != Number::kBool || index.position != 0 ||
      call.inputs[2].rank() > 0 || call.op.option("accumulate", 0) != 0) {
    throw NoRule{};
  }
  AbstractTensor mask = call.inputs[1];
  while (mask.rank() > 0 && mask.rank() < target.rank()) mask = unsqueeze(mask, mask.rank());
  return rounded(call.outputs.at(0), where(mask, call.inputs[2], target));
}

std::vector<AbstractTensor> by_family(const AbstractCall& call) {
  const auto all_outputs = [&](const AbstractTensor& result) {
    return std::vector(call.outputs.size(), result);
  };
  const Family family = family_of(call.op);
  if (family == Family::kFactory) return {factory(call)};
  if (call.inputs.empty()) throw NoRule{};
  switch (family) {
    case Family::kElementwise:
      if (call.outputs.size() == 1 || call.is("native_dropout")) return {pointwise(call)};
      return all_outputs(map_cells(call.inputs, any_function));
    case Family::kAlongDims:
    case Family::kSum:
    case Family::kMean:
      return along_dims(call);
    case Family::kMatmul:
      return {matrix_product(call)};
    case Family::kCountedLoss:
      return nll_loss(call);
    case Family::kLoss:
      if (call.op.option("reduction", 1) != 0 || call.op.name.starts_with("multi")) break;
      return {map_cells(call.inputs, any_function)};
    default:
      break;
  }
  throw NoRule{};
}

std::vector<AbstractTensor> by_name(const AbstractCall& call) {
  if (call.is("arange")) return {counting(call)};
  if (call.is("lift_fresh") && call.literals.numbers.contains("self")) {
    return {rounded(call.outputs.at(0), uniform(call.shape(), literal(call.number("self", 0))))};
  }
  if (call.is("cat stack")) return {joined(call)};
  if (call.is("bitsandbytes::gemm_4bit")) return {quantized_product(call)};
  if (call.is("repeat")) return {repeated(call)};
  if (call.is("constant_pad_nd")) return {rounded(call.outputs.at(0), constant_pad(call))};
  if (call.is("tril triu")) return {triangle(call)};
  if (call.is("embedding gather index_select index masked_select")) return {look_up(call)};
  if (call.is("index_put _index_put_impl")) return {masked_assignment(call)};
  if (call.is("scatter scatter_add")) return along_dims(call);
  if (call.op.name.starts_with("_scaled_dot_product") || call.is("scaled_dot_product_attention")) {
    return {attention(call)};
  }
  if (call.is("native_layer_norm _fused_rms_norm")) {
    const AbstractTensor input = map_cells(call.inputs, any_function);
    const int first = input.rank() - trailing_dims(call.op);
    return std::vector(call.outputs.size(), mix_along(input, dims_from(first, input.rank())));
  }
  return by_family(call);
}

}  // namespace

bool AbstractCall::is(std::string_view names) const {
  return (" " + std::string(names) + " ").find(" " + op.name + " ") != std::string::npos;
}

const AbstractTensor* AbstractCall::find(std::string_view argument) const {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (op.inputs[i].name == argument) return &inputs[i];
  }
  return nullptr;
}

AbstractTensor AbstractCall::operand(std::string_view argument) const {
  if (const AbstractTensor* tensor = find(argument)) return *tensor;
  const auto found = literals.numbers.find(std::string(argument));
  if (found == literals.numbers.end()) throw NoRule{};
  return uniform({}, literal(found->second));
}

double AbstractCall::number(const std::string& argument, double otherwise) const {
  const auto found = literals.numbers.find(argument);
  return found == literals.numbers.end() ? otherwise : found->second;
}

// An operator that sees no padded size cannot bring the width in.
Fact function_of_inputs(const AbstractCall& call) {
  Fact fact;
  bool sees_width = false;
  for (const AbstractTensor& input : call.inputs) {
    sees_width = sees_width || std::ranges::any_of(input.shape, varies);
    fact = depending_on(fact, input.summary());
  }
  for (const Strided& output : call.outputs) {
    sees_width = sees_width || std::ranges::any_of(output.shape, varies);
  }
  return sees_width ? unstable() : fact;
}

std::vector<AbstractTensor> apply_rule(const AbstractCall& call) {
  try {
    if (call.outputs.empty() || call.find("out") != nullptr) throw NoRule{};
    return by_name(call);
  } catch (const NoRule&) {
    return std::vector(call.outputs.size(), uniform({}, function_of_inputs(call)));
  }
}

}  // namespace vramgov::trimming
