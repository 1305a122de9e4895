#include <algorithm>
#include <numeric>

#include "split/trimming_rules.h"

namespace vramgov::trimming {
namespace {

AbstractTensor either_tensor(const AbstractTensor& left, const AbstractTensor& right) {
  return map_cells({left, right}, [](auto facts) { return either(facts[0], facts[1]); });
}

// Puts `count` elements before or after a position's own.
AbstractTensor extend(const AbstractTensor& body, AbstractTensor added, int dim, bool in_front) {
  const std::int64_t count = added.shape[dim].front();
  std::ranges::fill(added.shape[dim], 1);
  const std::vector<AbstractTensor> aligned = align({body, added});
  AbstractTensor result = map_cells({aligned[0]}, [](auto facts) {
    Fact fact = facts[0];
    fact.ramp.reset();
    return fact;
  });
  const int k = result.position_of(dim);
  Position& position = result.positions.at(k);
  // An empty kept region is where a row is shorter than what was sliced off.
  const bool may_be_short = position.extra < -1;
  for (int cell = 0; cell < std::ssize(result.cells); ++cell) {
    const Line line = line_at(aligned[0], cell, k);
    const Fact& extra = aligned[1].cells[cell];
    const Fact end = in_front ? line[kTail] : either_by_width(line[kTail], extra);
    const Fact kept = either(line[kKept], in_front ? extra : end);
    const Fact first = in_front ? extra : line[kFirst];
    result.cells[cell] =
        Line{kept, may_be_short ? either(end, extra) : end, first, kept}[region_of(cell, k)];
  }
  if (!in_front && may_be_short) throw NoRule{};
  position.extra += count;
  position.count = result.shape[dim] = position.count + count;
  const std::optional<double> ramp = aligned[0].positions[k].ramp;
  if (ramp && in_front && count == 1 && added.summary().value.is(*ramp - 1)) {
    set_ramp(result, k, *ramp - 1);
  }
  return result;
}

// The element of a line that `index` picks. It must be there at every width.
Fact pick(const AbstractTensor& source, int cell, int position, const AbstractTensor& indices) {
  const Position& along = source.positions[position];
  const Fact& index = indices.cells[cell];
  const Line line = line_at(source, cell, position);
  for (int k = 0; k < std::ssize(indices.positions); ++k) {
    if (indices.positions[k].ramp == 0 && indices.positions[k].is_like(along)) {
      return line[region_of(cell, k)];
    }
  }
  if (index.is_zero()) return line[kFirst];
  const bool is_kept = index.value.low >= 0 && index.axis == along.axis &&
                       index.past_length.high < static_cast<double>(along.extra);
  return is_kept ? depending_on(line[kKept], index) : either_by_width(line[kKept], line[kTail]);
}

// `indices[i]` picks along dimension `dims[i]` of `source`, and has been laid out in the result's
// shape. `targets` says where the source's other dimensions go.
AbstractTensor gather_elements(AbstractTensor source, std::vector<int> targets,
                               const std::vector<int>& dims, std::vector<AbstractTensor> indices,
                               const Shape& shape) {
  // The dimensions that are indexed wait in front of the result's.
  const int count = static_cast<int>(dims.size());
  Shape joint = shape;
  for (int& target : targets) target += count;
  for (int i = 0; i < count; ++i) {
    joint.insert(joint.begin() + i, source.shape[dims[i]]);
    targets[dims[i]] = i;
  }
  for (const Position& position : source.positions) {
    if (joint[targets[position.dim]] != source.shape[position.dim]) throw NoRule{};
  }
  if (source.rows && joint[targets[source.rows->dim]] != source.shape[source.rows->dim]) {
    forget_rows(source);
  }
  source = rearrange(std::move(source), joint, targets);
  if (source.rows && source.rows->dim < count) {
    const std::optional<Coordinate>& own = indices[source.rows->dim].rows;
    if (own && own->ramp == 0 && source.rows->count == joint[source.rows->dim]) {
      source.rows = Coordinate{own->dim + count, own->inner, own->count, std::nullopt};
    } else {
      forget_rows(source);
    }
  }
  for (int i = 0; i < count; ++i) {
    const std::vector<AbstractTensor> aligned = align({source, indices[i]});
    const int position = aligned[0].position_of(i);
    if (position < 0) {
      source = map_cells(aligned, [](auto facts) {
        Fact element = depending_on(facts[0], truth(function_of(facts[1])));
        element.ramp.reset();
        return element;
      });
    } else {
      source = remove_position(aligned[0], position, [&](int cell) {
        return pick(aligned[0], cell, position, aligned[1]);
      });
    }
    std::ranges::fill(source.shape[i], 1);
  }
  for (int i = 0; i < count; ++i) source = squeeze(source, 0);
  return source;
}

// Tensors of indices replace `dims`, and their common shape starts at `place` in the result.
AbstractTensor index_dims(const AbstractTensor& source, const std::vector<int>& dims,
                          std::vector<AbstractTensor> indices, int place, const Shape& shape) {
  const int index_rank = static_cast<int>(shape.size() + dims.size()) - source.rank();
  std::vector<int> targets(source.rank());
  for (int dim = 0, next = 0; dim < source.rank(); ++dim) {
    if (std::ranges::count(dims, dim) > 0) continue;
    targets[dim] = next < place ? next : next + index_rank;
    ++next;
  }
  for (AbstractTensor& index : indices) {
    std::vector<int> places(index.rank());
    std::iota(places.begin(), places.end(), place + index_rank - index.rank());
    index = rearrange(std::move(index), shape, places);
  }
  return gather_elements(source, targets, dims, std::move(indices), shape);
}

// The elements where `mask` is true. The mask is laid over the source from its first dimension.
AbstractTensor select_by_mask(const AbstractTensor& source, AbstractTensor mask) {
  while (mask.rank() > 0 && mask.rank() < source.rank()) mask = unsqueeze(mask, mask.rank());
  AbstractTensor picked = map_cells({mask, source}, [](auto facts) {
    return facts[0].is_zero() ? facts[0] : any_function(facts);
  });
  std::vector<int> dims(picked.rank());
  std::iota(dims.begin(), dims.end(), 0);
  return uniform({}, function_of(sum_over(std::move(picked), dims).summary()));
}

}  // namespace

AbstractTensor concatenate(std::vector<AbstractTensor> parts, int dim) {
  for (AbstractTensor& part : parts) {
    if (part.rows && part.rows->dim == dim) forget_rows(part);
  }
  const auto has_position = [&](const AbstractTensor& part) { return part.position_of(dim) >= 0; };
  const auto body = std::ranges::find_if(parts, has_position);
  if (body == parts.end()) {
    return std::accumulate(parts.begin(), parts.end(), parts.at(0), either_tensor);
  }
  if (std::any_of(body + 1, parts.end(), has_position)) throw NoRule{};
  AbstractTensor result = *body;
  for (auto part = body; part != parts.begin();) result = extend(result, *--part, dim, true);
  for (auto part = body + 1; part != parts.end(); ++part)
    result = extend(result, *part, dim, false);
  return result;
}

AbstractTensor constant_pad(const AbstractCall& call) {
  AbstractTensor result = call.operand("self");
  const Sizes& amounts = call.op.options.at("pad");
  for (int i = 0; i < std::ssize(amounts); ++i) {
    if (amounts[i] < 0) throw NoRule{};
    if (amounts[i] == 0) continue;
    const int dim = result.rank() - 1 - i / 2;
    AbstractTensor added = uniform(Shape(result.rank(), call.dimensions.constant(1)),
                                   literal(call.number("value", 0)));
    added.shape[dim] = call.dimensions.constant(amounts[i]);
    result = concatenate(i % 2 == 0 ? std::vector{added, result} : std::vector{result, added}, dim);
  }
  return result;
}

AbstractTensor look_up(const AbstractCall& call) {
  const AbstractTensor& source = call.inputs.at(0);
  const std::vector<AbstractTensor> indices(call.inputs.begin() + 1, call.inputs.end());
  if (call.is("embedding")) return index_dims(source, {0}, indices, 0, call.shape());
  if (call.is("gather index_select")) {
    const int dim = source.wrap(call.op.option("dim", 0));
    if (source.rank() == 0 || indices.at(0).rank() == 0) throw NoRule{};
    if (call.is("index_select")) return index_dims(source, {dim}, indices, dim, call.shape());
    std::vector<int> targets(source.rank());
    std::iota(targets.begin(), targets.end(), 0);
    return gather_elements(source, targets, {dim}, indices, call.shape());
  }
  std::vector<int> dims;
  for (const Argument& index : std::span(call.op.inputs).subspan(1)) {
    dims.push_back(index.position);
    if (index.tensor.element_bytes > 1) continue;
    const bool is_broadcast = call.is("masked_select") && index.tensor.rank() != source.rank();
    if (indices.size() > 1 || index.position > 0 || is_broadcast) throw NoRule{};
    if (std::ranges::any_of(call.shape(), varies)) throw NoRule{};
    return select_by_mask(source, indices[0]);
  }
  const bool are_adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  return index_dims(source, dims, indices, are_adjacent ? dims.front() : 0, call.shape());
}

}  // namespace vramgov::trimming
