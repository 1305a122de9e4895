// Judges other batches by the one that was profiled, and says when to profile again.
#pragma once

#include <cstdint>
#include <vector>

#include "savings/costs.h"

namespace vramgov::plan {

// One step's batch, and the room that it has. A batch that is never split counts as one sample.
struct Demand {
  int samples = 1;
  std::int64_t elements_per_sample = 1;
  int fewest_samples = 0;  // in a micro-batch; 0 if it cannot be split
  Bytes room_bytes = kUnlimited;
};

// `piece_samples` is that of the plan in use: 0 for a whole batch, or without a plan.
class ProfileScaler {
 public:
  // The numbers of samples to profile, until one fits.
  std::vector<int> begin_profile(const Demand& demand);
  void profiled(int samples, std::int64_t elements_per_sample);
  // The samples to profile straight after that, given the plan that it led to; 0 for none.
  int second_profile(const Demand& demand, int piece_samples) const;

  // For a step that can be tried again.
  bool wants_profile(const Demand& demand, int piece_samples) const;
  // For one that cannot, and so is planned for the largest batch since the profiled step.
  bool is_outgrown_by(std::int64_t elements_per_sample);
  Demand largest_demand() const { return {.elements_per_sample = most_elements_}; }

  // With the demand's samples and scale.
  Situation sized(Situation situation, const Demand& demand) const;

 private:
  bool is_rough(const Demand& demand, int piece_samples) const;

  int samples_ = 1;
  std::int64_t elements_ = 1;  // in each
  std::int64_t most_elements_ = 1;
  Bytes room_bytes_ = 0;
};

}  // namespace vramgov::plan
