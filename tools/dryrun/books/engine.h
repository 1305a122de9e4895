#pragma once

#include <algorithm>
#include <cstddef>
#include <map>

namespace vramgov::dryrun {

// A part of a device that does one thing at a time: its processors, or one direction of its link.
// Threads queue work out of the order of simulated time, so work fills the gaps that are left.
class Engine {
 public:
  // Takes that much of the idle time from `start` on, and returns when the work ends.
  double run(double start, double seconds) {
    auto next = busy_.upper_bound(start);
    if (next != busy_.begin() && std::prev(next)->second >= start) --next;
    const double first = next == busy_.end() ? start : std::min(start, next->first);
    double reached = start;
    for (; next != busy_.end() && next->first <= reached + seconds; next = busy_.erase(next)) {
      seconds -= std::max(next->first - reached, 0.0);
      reached = next->second;
    }
    busy_.emplace_hint(next, first, reached + seconds);
    if (busy_.size() > kKeptSpans) busy_.erase(busy_.begin());
    return reached + seconds;
  }

 private:
  static constexpr std::size_t kKeptSpans = 16384;

  std::map<double, double> busy_;  // each span's end, by its start
};

}  // namespace vramgov::dryrun
