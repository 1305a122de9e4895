// A curve of any length in a bounded number of points, with its spikes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace vramgov::journal {

// Where the curve is broken. NaN, in contrast, is a value that went wrong.
inline constexpr double kGap = std::numeric_limits<double>::infinity();

struct Point {
  std::int64_t microseconds = 0;
  std::int64_t step = 0;
  double value = 0;
  std::size_t line = 0;  // that it came from
};

// Points inside a level stretch are left out, which loses nothing. If too many remain, they are
// put into buckets that are short both in time and in steps, and each bucket keeps its first, last,
// lowest and highest point, and one NaN and one gap. Buckets are aligned powers of two, so thinning
// what was thinned before does not wear the old part of a curve down faster than the new.
class Series {
 public:
  explicit Series(std::size_t most_points) : most_points_(most_points) {}

  void add(const Point& point);
  // At most `most_points`, or those of one bucket.
  std::vector<Point> thinned(std::size_t most_points) const;
  std::vector<Point> thinned() const { return thinned(most_points_); }
  bool empty() const { return points_.empty(); }

 private:
  std::size_t most_points_;
  std::vector<Point> points_;
};

}  // namespace vramgov::journal
