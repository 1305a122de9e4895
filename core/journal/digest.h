// A summary of a track's lines: curves, and events by kind.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "journal/series.h"

namespace vramgov::journal {

// The fields of steps and samples whose spikes are kept. The loss comes first.
inline constexpr std::array<std::string_view, 10> kCurves = {
    "loss",        "samples_per_second", "micro_batch",  "retries",    "own_bytes",
    "spill_bytes", "neighbour_bytes",    "budget_bytes", "room_bytes", "saved_bytes"};

enum class LineKind { kDamaged, kNewer, kStart, kContinue, kStep, kSample, kEnd, kEvent };

// Lines are numbered from 0, in the order that they are added.
class Digest {
 public:
  Digest(std::size_t most_points, std::size_t most_events_of_a_kind);

  LineKind add(std::string_view line);

  const std::vector<Series>& curves() const { return curves_; }
  // An event's value is its line's number, so a bucket keeps its first and its last.
  const std::map<std::string, Series, std::less<>>& events() const { return events_; }

 private:
  void add_event(std::string_view kind, Point point);

  std::size_t most_events_;
  std::vector<Series> curves_;
  std::map<std::string, Series, std::less<>> events_;
  std::size_t lines_ = 0;
  Point last_;
};

}  // namespace vramgov::journal
