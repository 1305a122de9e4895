#include "journal/series.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>

namespace vramgov::journal {
namespace {

// Two numbers share a bucket of width 2^n if this is at most n.
int distance(std::int64_t one, std::int64_t other) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(one ^ other)));
}

// How many neighbouring points are at each distance, along one axis.
class Distances {
 public:
  Distances(std::span<const Point> points, std::int64_t Point::* axis) {
    for (std::size_t i = 1; i < points.size(); ++i) {
      ++counts_.at(distance(points[i - 1].*axis, points[i].*axis));
    }
  }

  // The least n for which buckets of width 2^n have at most so many borders between them.
  int width_for(std::size_t borders) const {
    int width = 64;
    for (std::size_t cut = 0; width > 0 && cut + counts_.at(width) <= borders; --width) {
      cut += counts_.at(width);
    }
    return width;
  }

 private:
  std::array<std::size_t, 65> counts_{};
};

void keep_extremes(std::span<const Point> bucket, std::vector<Point>& kept) {
  const Point* none = &bucket.front();
  const Point *lowest = none, *highest = none, *wrong = none, *gap = none;
  for (const Point& point : bucket) {
    if (std::isnan(point.value)) {
      wrong = &point;
    } else if (point.value == kGap) {
      gap = &point;
    } else {
      if (!std::isfinite(lowest->value) || point.value < lowest->value) lowest = &point;
      if (!std::isfinite(highest->value) || point.value > highest->value) highest = &point;
    }
  }
  std::array chosen = {none, lowest, highest, wrong, gap, &bucket.back()};
  std::sort(chosen.begin(), chosen.end());
  for (const Point* point : std::span(chosen.begin(), std::unique(chosen.begin(), chosen.end()))) {
    kept.push_back(*point);
  }
}

}  // namespace

void Series::add(const Point& point) {
  const std::size_t size = points_.size();
  if (size >= 2 && points_[size - 1].value == point.value &&
      points_[size - 2].value == point.value) {
    points_.back() = point;
    return;
  }
  points_.push_back(point);
  if (size > 8 * most_points_ + 64) points_ = thinned(2 * most_points_);
}

std::vector<Point> Series::thinned(std::size_t most_points) const {
  if (points_.size() <= most_points) return points_;
  const std::span points(points_);
  const Distances in_time(points, &Point::microseconds);
  const Distances in_steps(points, &Point::step);
  for (std::size_t borders = most_points / 2;; borders = borders * 2 / 3) {
    const int time_width = in_time.width_for(borders);
    const int step_width = in_steps.width_for(borders);
    std::vector<Point> kept;
    for (std::size_t begin = 0, end = 1; end <= points.size(); ++end) {
      if (end < points.size() &&
          distance(points[end - 1].microseconds, points[end].microseconds) <= time_width &&
          distance(points[end - 1].step, points[end].step) <= step_width) {
        continue;
      }
      keep_extremes(points.subspan(begin, end - begin), kept);
      begin = end;
    }
    if (kept.size() <= most_points || borders == 0) return kept;
  }
}

}  // namespace vramgov::journal
