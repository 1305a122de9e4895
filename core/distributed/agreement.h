// What data-parallel ranks conclude from each other's reports. Every rank gets the same answer.
#pragma once

#include <cstdint>
#include <vector>

namespace vramgov {

// Of one rank's batch.
struct RankReport {
  std::int64_t samples = 0;
  std::int64_t method = 0;  // names how its loss adds up; 0 if that is not known
  int passes = 0;           // that it needs before it knows its counts
  std::vector<double> counts;
};

struct Agreement {
  std::int64_t samples = 0;
  // The first rank whose loss does not add up as the others' do, or -1. With one, no rank splits,
  // and losses are weighed by their samples.
  int dissenter = -1;
  // Every rank knows a method, so one of them may only be out of date.
  bool is_doubtful = false;
  int passes = 0;
  std::vector<double> totals;  // if no pass is needed
};

Agreement agree(const std::vector<RankReport>& reports);

}  // namespace vramgov
