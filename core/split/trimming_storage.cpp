#include "split/trimming_storage.h"

#include <algorithm>

namespace vramgov::trimming {
namespace {

// Trimming leaves at least this many positions, even of a shorter row.
constexpr int kLeastWidth = 2;

bool has_unknown_sizes(const AbstractTensor& tensor) {
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.has_unknown_size(dim)) return true;
  }
  return false;
}

// What is true of a tensor's elements when it is not known which is which.
Fact any_element(const AbstractTensor& tensor) {
  Fact fact = depending_on(tensor.summary(), unstable());
  fact.axis = -1;
  return fact;
}

Extent element_count(const Strided& view) {
  Extent count(view.offset.size(), 1);
  for (const Extent& size : view.shape) count = count * size;
  return count;
}

// The positions from `front` on, without the last `back`.
void slice_position(AbstractTensor& tensor, int k, std::int64_t front, std::int64_t back) {
  Position& position = tensor.positions[k];
  const bool starts_in_kept = front <= position.extra;
  map_lines(tensor, k, [&](const Line& line) {
    const Fact anywhere = either(line[kKept], line[kTail]);
    const Fact& first = front == 0 ? line[kFirst] : starts_in_kept ? line[kKept] : anywhere;
    return Line{line[kKept], back > 0 ? anywhere : line[kTail], first, line[kKept]};
  });
  position.extra -= front + back;
  if (position.ramp) set_ramp(tensor, k, *position.ramp + static_cast<double>(front));
}

// The positions from `start` to before `end`, which do not follow the width.
AbstractTensor take_head(const AbstractTensor& tensor, int k, std::int64_t start,
                         std::int64_t end) {
  const std::int64_t extra = tensor.positions[k].extra;
  if (end > kLeastWidth + extra) throw NoRule{};
  return remove_position(tensor, k, [&](int cell) {
    const Line line = line_at(tensor, cell, k);
    if (start == 0 && end == 1) return line[kFirst];
    return end <= 1 + extra ? line[kKept] : either(line[kKept], line[kTail]);
  });
}

}  // namespace

AbstractStorage::AbstractStorage(const Dimensions& dimensions, const Strided& layout,
                                 AbstractTensor contents)
    : dimensions_(&dimensions), layout_(layout), contents_(std::move(contents)) {
  const bool has_coordinates = contents_.rows || !contents_.positions.empty();
  const bool has_same_rank = contents_.shape.size() == layout.shape.size();
  contents_.shape = layout.shape;
  try {
    if (has_coordinates && !has_same_rank) throw NoRule{};
    find_positions(contents_, dimensions);
    if (has_unknown_sizes(contents_)) throw NoRule{};
  } catch (const NoRule&) {
    contents_ = uniform(layout.shape, any_element(contents_));
  }
}

Extent AbstractStorage::stride_of(const Coordinate& coordinate) const {
  if (!layout_) throw NoRule{};
  return layout_->strides.at(coordinate.dim) * coordinate.inner;
}

AbstractStorage::Selection AbstractStorage::select(const Strided& view,
                                                   const Coordinate& coordinate) const {
  const Extent steps = stride_of(coordinate);
  const Extent one = dimensions_->constant(1);
  Selection selection{-1, one, one, one};
  for (std::size_t trace = 0; trace < steps.size(); ++trace) {
    const std::int64_t step = steps[trace];
    const std::int64_t count = coordinate.count[trace];
    if (step <= 0) throw NoRule{};
    const std::int64_t start = selection.start[trace] = view.offset[trace] / step % count;
    std::int64_t reach = view.offset[trace] % step;  // within one index of the coordinate
    int carrier = -1;
    for (int dim = 0; dim < std::ssize(view.shape); ++dim) {
      const std::int64_t size = view.shape[dim][trace];
      const std::int64_t stride = view.strides[dim][trace];
      if (size <= 1 || stride % (step * count) == 0) continue;
      if ((size - 1) * stride < step) {
        reach += (size - 1) * stride;
        continue;
      }
      if (carrier >= 0 || step % stride != 0 || size % (step / stride) != 0) throw NoRule{};
      carrier = dim;
      selection.inner[trace] = step / stride;
      reach += step - stride;
      const std::int64_t taken = size / selection.inner[trace];
      if (start + taken > count && (start > 0 || taken % count != 0)) throw NoRule{};
      selection.count[trace] = std::min(taken, count);
    }
    if (reach >= step || (trace > 0 && carrier != selection.dim)) throw NoRule{};
    selection.dim = carrier;
  }
  return selection;
}

// With the positions taken out, the view must pick the same elements at every width.
void AbstractStorage::require_same_features(const Strided& view) const {
  std::vector<std::pair<Extent, Extent>> removed;  // strides and counts, the outermost first
  removed.reserve(contents_.positions.size());
  for (const Position& position : contents_.positions) {
    removed.emplace_back(stride_of(position), position.count);
  }
  std::ranges::sort(removed, std::greater{});
  const auto require_same = [&](Extent distance) {
    for (const auto& [steps, counts] : removed) {
      for (std::size_t i = 0; i < steps.size(); ++i) {
        distance[i] = distance[i] / (steps[i] * counts[i]) * steps[i] + distance[i] % steps[i];
      }
    }
    if (varies(distance)) throw NoRule{};
  };
  require_same(view.offset);
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (!is_always(view.shape[dim], 1)) require_same(view.strides[dim]);
  }
}

AbstractTensor AbstractStorage::read_exactly(const Strided& view) const {
  AbstractTensor tensor = contents_;
  if (tensor.rows) {
    const Selection rows = select(view, *tensor.rows);
    tensor.rows->dim = rows.dim;
    tensor.rows->inner = rows.inner;
    if (rows.count != tensor.rows->count) forget_rows(tensor);
  }
  for (int k = static_cast<int>(contents_.positions.size()) - 1; k >= 0; --k) {
    const Selection part = select(view, contents_.positions[k]);
    const Extent left_out = contents_.positions[k].count - part.count;
    const std::int64_t start = part.start.front();
    if (varies(part.start)) throw NoRule{};
    if (!varies(part.count)) {
      tensor = take_head(tensor, k, start, start + part.count.front());
      continue;
    }
    if (varies(left_out)) throw NoRule{};
    if (left_out.front() > 0) slice_position(tensor, k, start, left_out.front() - start);
    tensor.positions[k].dim = part.dim;
    tensor.positions[k].inner = part.inner;
    tensor.positions[k].count = part.count;
  }
  require_same_features(view);
  tensor.shape = view.shape;
  find_positions(tensor, *dimensions_);
  if (has_unknown_sizes(tensor)) throw NoRule{};
  return tensor;
}

AbstractTensor AbstractStorage::read(const Strided& view) const {
  if (layout_ && (view.number != layout_->number || view.element_bytes != layout_->element_bytes)) {
    return uniform(view.shape, unstable());
  }
  try {
    return read_exactly(view);
  } catch (const NoRule&) {
    return uniform(view.shape, any_element(contents_));
  }
}

// An element is then the old one or a new one, and only the view's start may decide which.
void AbstractStorage::write_part(const Strided& view, const AbstractTensor& values) {
  const AbstractTensor old = read_exactly(view);
  AbstractTensor written = align({old, values}).back();
  if (!old.rows) forget_rows(written);
  std::vector<int> sources;  // for each position, the view's, or -1 for a few at the start
  int next = 0;
  for (const Position& position : contents_.positions) {
    const Selection part = select(view, position);
    if (varies(part.count) && part.count + part.start.front() != position.count) throw NoRule{};
    sources.push_back(varies(part.count) ? next++ : -1);
  }
  if (next != std::ssize(written.positions)) throw NoRule{};
  for (int cell = 0; cell < std::ssize(contents_.cells); ++cell) {
    for (int source = 0; source < std::ssize(written.cells); ++source) {
      bool may_land = true;
      for (int k = 0; k < std::ssize(sources); ++k) {
        if (sources[k] < 0) continue;
        const Region from = region_of(source, sources[k]);
        const Region to = region_of(cell, k);
        const bool in_kept = to != kTail && (to != kFirst || contents_.positions[k].extra >= 0);
        may_land = may_land && (from == kKept ? to != kTail : from == kTail && !in_kept);
      }
      if (may_land) contents_.cells[cell] = either(contents_.cells[cell], written.cells[source]);
    }
  }
}

bool AbstractStorage::write(const Strided& view, const AbstractTensor& values) {
  if (!layout_) {
    return read(view).summary().is_stable() && values.summary().is_stable() &&
           !varies(element_count(view));
  }
  if (std::ranges::min(element_count(view) - element_count(*layout_)) >= 0) {
    *this = AbstractStorage(*dimensions_, view, values);
    return true;
  }
  try {
    if (view.number != layout_->number) throw NoRule{};
    write_part(view, values);
    if (contents_.rows) contents_.rows->ramp.reset();
    for (Position& position : contents_.positions) position.ramp.reset();
  } catch (const NoRule&) {
    *this = AbstractStorage(*dimensions_, Strided(*layout_), uniform({}, unstable()));
  }
  return true;
}

void AbstractStorage::blame(int call) {
  for (Fact& fact : contents_.cells) {
    if (fact.culprit == Fact::kThisCall && call >= 0) fact.culprit = call;
  }
}

}  // namespace vramgov::trimming
