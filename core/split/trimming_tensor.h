// A tensor as the proof of trimming sees it: a few facts, for a few regions of its positions.
#pragma once

#include <array>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "split/trace.h"
#include "split/trimming_fact.h"

namespace vramgov::trimming {

// A size, a stride or an offset, in each of the traces.
using Extent = std::vector<std::int64_t>;
using Shape = std::vector<Extent>;

bool varies(const Extent& extent);
bool is_always(const Extent& extent, std::int64_t number);
Extent operator*(Extent left, const Extent& right);
Extent operator+(Extent left, std::int64_t right);
Extent operator-(Extent left, const Extent& right);

// The sizes that the traces were made at.
struct Dimensions {
  Extent samples;
  std::vector<Extent> widths;  // of each padded axis

  Extent constant(std::int64_t number) const { return Extent(samples.size(), number); }
};

// Thrown where no rule applies. The result then counts as depending on the width.
struct NoRule : std::exception {};

// Index i of `dim` has the coordinate (i / inner) % count.
struct Coordinate {
  int dim = 0;
  Extent inner;
  Extent count;
  // Set if every element is its own coordinate plus this.
  std::optional<double> ramp;

  bool is_at(const Coordinate& other) const {
    return dim == other.dim && inner == other.inner && count == other.count;
  }
};

// A coordinate whose count is the width of a padded axis plus `extra`.
struct Position : Coordinate {
  int axis = 0;
  std::int64_t extra = 0;

  bool is_like(const Position& other) const { return axis == other.axis && extra == other.extra; }
};

// Where a position p lies, for a row of length L. The last two only sharpen what the others say.
enum Region {
  kKept,      // p < L + extra: it is there at every width
  kTail,      // the others, which trimming may remove
  kFirst,     // p = 0
  kDiagonal,  // kept, and the same p in all like positions that are in this region
};
inline constexpr int kRegions = 4;

// The facts for each region of one position, with the regions of the others fixed.
using Line = std::array<Fact, kRegions>;

// The facts hold for every row with its own length. Without `rows` they hold for any length.
struct AbstractTensor {
  Shape shape;
  std::optional<Coordinate> rows;
  std::vector<Position> positions;
  std::vector<Fact> cells{Fact{}};  // digit k of the index, in base kRegions, is for position k

  int rank() const { return static_cast<int>(shape.size()); }
  int wrap(std::int64_t dim) const { return static_cast<int>(dim < 0 ? dim + rank() : dim); }
  // The position that is all of `dim`, or -1 if `dim` has none. Throws NoRule if it has more.
  int position_of(int dim) const;
  // Whether the size of `dim` follows a width in a way that no position accounts for.
  bool has_unknown_size(int dim) const;
  // What holds for every element.
  Fact summary() const;
};

Region region_of(int cell, int position);
int with_region(int cell, int position, Region region);
Line line_at(const AbstractTensor& tensor, int cell, int position);

// The position that a dimension of this size would be.
std::optional<Position> position_sized(const Extent& size, int dim, const Dimensions& dimensions);

AbstractTensor uniform(Shape shape, const Fact& fact);
// Makes a position of every dimension that is a width plus a constant.
void find_positions(AbstractTensor& tensor, const Dimensions& dimensions);
// Says that every element is its coordinate along `position`, plus `offset`.
void set_ramp(AbstractTensor& tensor, int position, double offset);

// Keeps only what is still true once elements of different rows meet.
void forget_rows(AbstractTensor& tensor);

// Gives the tensor a shape in which each of its dimensions d is `targets[d]`. Only dimensions
// without positions may go, for which the target is -1.
AbstractTensor rearrange(AbstractTensor tensor, Shape shape, const std::vector<int>& targets);
AbstractTensor unsqueeze(const AbstractTensor& tensor, int dim);
AbstractTensor squeeze(const AbstractTensor& tensor, int dim);

// Broadcasts the tensors, after which they all have the same coordinates. Those of the first keep
// their order.
std::vector<AbstractTensor> align(std::vector<AbstractTensor> tensors);

AbstractTensor map_cells(std::vector<AbstractTensor> inputs,
                         const std::function<Fact(std::span<const Fact>)>& rule);
void map_lines(AbstractTensor& tensor, int position, const std::function<Line(const Line&)>& rule);
// `rule` gives the fact that replaces the line through a cell.
AbstractTensor remove_position(const AbstractTensor& tensor, int position,
                               const std::function<Fact(int cell)>& rule);

}  // namespace vramgov::trimming
