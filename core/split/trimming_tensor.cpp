#include "split/trimming_tensor.h"

#include <algorithm>
#include <numeric>

namespace vramgov::trimming {
namespace {

constexpr int kMostPositions = 4;

bool lies_outside(const Coordinate& outer, const Coordinate& inner) {
  const Extent span = inner.inner * inner.count;
  for (std::size_t i = 0; i < span.size(); ++i) {
    if (outer.inner[i] % span[i] != 0) return false;
  }
  return true;
}

void require_disjoint(const Coordinate& left, const Coordinate& right) {
  if (left.dim == right.dim && !lies_outside(left, right) && !lies_outside(right, left)) {
    throw NoRule{};
  }
}

int index_of(const std::vector<Position>& positions, const Position& wanted) {
  const auto found = std::ranges::find_if(
      positions, [&](const Position& position) { return position.is_at(wanted); });
  return found == positions.end() ? -1 : static_cast<int>(found - positions.begin());
}

// `positions` includes the tensor's own.
void spread_over(AbstractTensor& tensor, std::vector<Position> positions) {
  if (positions.size() > kMostPositions) throw NoRule{};
  std::vector<int> places;
  for (const Position& position : tensor.positions) {
    places.push_back(index_of(positions, position));
    positions[places.back()].ramp = position.ramp;
  }
  std::vector<Fact> cells(std::size_t{1} << 2 * positions.size());
  for (int cell = 0; cell < std::ssize(cells); ++cell) {
    int source = 0;
    for (int k = 0; k < std::ssize(places); ++k) {
      source = with_region(source, k, region_of(cell, places[k]));
    }
    cells[cell] = tensor.cells[source];
  }
  tensor.positions = std::move(positions);
  tensor.cells = std::move(cells);
}

void broadcast(std::vector<AbstractTensor>& tensors) {
  Shape shape;
  for (const AbstractTensor& tensor : tensors) {
    const int missing = std::max<int>(tensor.rank() - std::ssize(shape), 0);
    shape.insert(shape.begin(), tensor.shape.begin(), tensor.shape.begin() + missing);
    for (int back = 1; back <= tensor.rank(); ++back) {
      if (is_always(shape.end()[-back], 1)) shape.end()[-back] = tensor.shape.end()[-back];
    }
  }
  for (AbstractTensor& tensor : tensors) {
    std::vector<int> targets(tensor.rank());
    std::iota(targets.begin(), targets.end(), std::ssize(shape) - tensor.rank());
    tensor = rearrange(std::move(tensor), shape, targets);
  }
}

std::optional<Coordinate> common_rows(std::vector<AbstractTensor>& tensors) {
  std::optional<Coordinate> rows;
  for (const AbstractTensor& tensor : tensors) {
    if (!tensor.rows) continue;
    if (rows && !rows->is_at(*tensor.rows)) {
      std::ranges::for_each(tensors, forget_rows);
      return std::nullopt;
    }
    rows = tensor.rows;
    rows->ramp.reset();
  }
  return rows;
}

// On the diagonal, like positions are one.
int representative(const std::vector<Position>& positions, int cell, int position) {
  for (int k = 0; k < position && region_of(cell, position) == kDiagonal; ++k) {
    if (region_of(cell, k) == kDiagonal && positions[k].is_like(positions[position])) return k;
  }
  return position;
}

Fact with_ramp(const AbstractTensor& tensor, int cell) {
  Fact fact = tensor.cells[cell];
  for (int k = 0; k < std::ssize(tensor.positions); ++k) {
    if (const auto& offset = tensor.positions[k].ramp) {
      fact.ramp = Ramp{representative(tensor.positions, cell, k), *offset};
    }
  }
  return fact;
}

// Turns a ramp that the cells agree on into the tensor's.
void collect_ramp(AbstractTensor& tensor) {
  std::optional<Ramp> ramp = tensor.cells.front().ramp;
  for (int cell = 0; cell < std::ssize(tensor.cells); ++cell) {
    if (ramp && region_of(cell, ramp->position) <= kTail && tensor.cells[cell].ramp != ramp) {
      ramp.reset();
    }
    tensor.cells[cell].ramp.reset();
  }
  for (Position& position : tensor.positions) position.ramp.reset();
  if (tensor.rows) tensor.rows->ramp.reset();
  if (ramp) set_ramp(tensor, ramp->position, ramp->offset);
}

}  // namespace

bool varies(const Extent& extent) { return !is_always(extent, extent.front()); }

bool is_always(const Extent& extent, std::int64_t number) {
  return std::ranges::count(extent, number) == std::ssize(extent);
}

Extent operator*(Extent left, const Extent& right) {
  for (std::size_t i = 0; i < left.size(); ++i) left[i] *= right[i];
  return left;
}

Extent operator+(Extent left, std::int64_t right) {
  for (std::int64_t& number : left) number += right;
  return left;
}

Extent operator-(Extent left, const Extent& right) {
  for (std::size_t i = 0; i < left.size(); ++i) left[i] -= right[i];
  return left;
}

int AbstractTensor::position_of(int dim) const {
  for (int k = 0; k < std::ssize(positions); ++k) {
    if (positions[k].dim != dim) continue;
    if (positions[k].count != shape[dim]) throw NoRule{};
    return k;
  }
  if (varies(shape.at(dim))) throw NoRule{};
  return -1;
}

bool AbstractTensor::has_unknown_size(int dim) const {
  Extent rest = shape.at(dim);
  for (const Position& position : positions) {
    if (position.dim != dim) continue;
    for (std::size_t i = 0; i < rest.size(); ++i) {
      if (rest[i] % position.count[i] != 0) return true;
      rest[i] /= position.count[i];
    }
  }
  return varies(rest);
}

Fact AbstractTensor::summary() const {
  return std::accumulate(cells.begin(), cells.end(), cells.front(), either);
}

Region region_of(int cell, int position) { return static_cast<Region>(cell >> 2 * position & 3); }

int with_region(int cell, int position, Region region) {
  return (cell & ~(3 << 2 * position)) | region << 2 * position;
}

Line line_at(const AbstractTensor& tensor, int cell, int position) {
  Line line;
  for (const Region region : {kKept, kTail, kFirst, kDiagonal}) {
    line[region] = tensor.cells[with_region(cell, position, region)];
  }
  return line;
}

std::optional<Position> position_sized(const Extent& size, int dim, const Dimensions& dimensions) {
  for (int axis = 0; axis < std::ssize(dimensions.widths); ++axis) {
    const Extent extra = size - dimensions.widths[axis];
    if (!varies(extra) && std::ranges::min(size) > 1) {
      return Position{{dim, dimensions.constant(1), size, std::nullopt}, axis, extra.front()};
    }
  }
  return std::nullopt;
}

AbstractTensor uniform(Shape shape, const Fact& fact) {
  return {std::move(shape), std::nullopt, {}, {fact}};
}

void find_positions(AbstractTensor& tensor, const Dimensions& dimensions) {
  std::vector<Position> positions = tensor.positions;
  for (Position& position : positions) position.ramp.reset();
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const auto found = position_sized(tensor.shape[dim], dim, dimensions);
    if (found && index_of(positions, *found) < 0) positions.push_back(*found);
  }
  spread_over(tensor, positions);
}

void set_ramp(AbstractTensor& tensor, int position, double offset) {
  Position& along = tensor.positions[position];
  along.ramp = offset;
  const double end = static_cast<double>(along.extra) + offset;
  const auto fact = [&](Interval value, Interval past_length) {
    Fact result = between(value.low, value.high);
    result.axis = along.axis;
    result.past_length = past_length;
    return result;
  };
  const Fact kept = fact({offset, kInfinity}, {-kInfinity, end - 1});
  const Line line{kept, fact({std::max(offset, end + 1), kInfinity}, {end, kInfinity}),
                  fact({offset, offset}, {-kInfinity, offset - 1}), kept};
  map_lines(tensor, position, [&](const Line&) { return line; });
}

void forget_rows(AbstractTensor& tensor) {
  if (!tensor.rows) return;
  tensor.rows.reset();
  if (std::ranges::any_of(tensor.positions, [](const Position& at) { return at.ramp.has_value(); }))
    return;
  Fact fact = tensor.summary();
  fact.axis = -1;
  std::ranges::fill(tensor.cells, fact);
}

AbstractTensor rearrange(AbstractTensor tensor, Shape shape, const std::vector<int>& targets) {
  if (tensor.rows && targets[tensor.rows->dim] < 0) forget_rows(tensor);
  if (tensor.rows) tensor.rows->dim = targets[tensor.rows->dim];
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (targets[dim] < 0 && varies(tensor.shape[dim])) throw NoRule{};
  }
  for (Position& position : tensor.positions) position.dim = targets[position.dim];
  tensor.shape = std::move(shape);
  return tensor;
}

AbstractTensor unsqueeze(const AbstractTensor& tensor, int dim) {
  if (tensor.shape.empty()) return tensor;
  Shape shape = tensor.shape;
  shape.insert(shape.begin() + dim, Extent(shape.front().size(), 1));
  std::vector<int> targets(tensor.rank());
  for (int old = 0; old < tensor.rank(); ++old) targets[old] = old < dim ? old : old + 1;
  return rearrange(tensor, shape, targets);
}

AbstractTensor squeeze(const AbstractTensor& tensor, int dim) {
  Shape shape = tensor.shape;
  shape.erase(shape.begin() + dim);
  std::vector<int> targets(tensor.rank());
  for (int old = 0; old < tensor.rank(); ++old) targets[old] = old < dim ? old : old - 1;
  targets[dim] = -1;
  return rearrange(tensor, shape, targets);
}

std::vector<AbstractTensor> align(std::vector<AbstractTensor> tensors) {
  broadcast(tensors);
  const std::optional<Coordinate> rows = common_rows(tensors);
  std::vector<Position> positions;
  for (const AbstractTensor& tensor : tensors) {
    for (const Position& position : tensor.positions) {
      if (index_of(positions, position) >= 0) continue;
      for (const Position& other : positions) require_disjoint(position, other);
      if (rows) require_disjoint(position, *rows);
      positions.push_back(position);
      positions.back().ramp.reset();
    }
  }
  for (AbstractTensor& tensor : tensors) {
    if (!tensor.rows) tensor.rows = rows;
    spread_over(tensor, positions);
  }
  return tensors;
}

AbstractTensor map_cells(std::vector<AbstractTensor> inputs,
                         const std::function<Fact(std::span<const Fact>)>& rule) {
  inputs = align(std::move(inputs));
  AbstractTensor result = inputs.at(0);
  std::vector<Fact> facts(inputs.size());
  for (int cell = 0; cell < std::ssize(result.cells); ++cell) {
    for (std::size_t i = 0; i < inputs.size(); ++i) facts[i] = with_ramp(inputs[i], cell);
    result.cells[cell] = rule(facts);
  }
  collect_ramp(result);
  return result;
}

void map_lines(AbstractTensor& tensor, int position, const std::function<Line(const Line&)>& rule) {
  for (int cell = 0; cell < std::ssize(tensor.cells); ++cell) {
    if (region_of(cell, position) != kKept) continue;
    const Line line = rule(line_at(tensor, cell, position));
    for (const Region region : {kKept, kTail, kFirst, kDiagonal}) {
      tensor.cells[with_region(cell, position, region)] = line[region];
    }
  }
}

AbstractTensor remove_position(const AbstractTensor& tensor, int position,
                               const std::function<Fact(int cell)>& rule) {
  AbstractTensor result{tensor.shape, tensor.rows, tensor.positions, {}};
  result.positions.erase(result.positions.begin() + position);
  for (int cell = 0; cell < std::ssize(tensor.cells); ++cell) {
    if (region_of(cell, position) == kKept) result.cells.push_back(rule(cell));
  }
  return result;
}

}  // namespace vramgov::trimming
