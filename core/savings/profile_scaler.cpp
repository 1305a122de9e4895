#include "savings/profile_scaler.h"

#include <algorithm>

namespace vramgov::plan {

std::vector<int> ProfileScaler::begin_profile(const Demand& demand) {
  room_bytes_ = demand.room_bytes;
  // A batch that can be split is here because its smallest micro-batch does not fit as it is.
  if (demand.fewest_samples > 0) return {std::min(demand.fewest_samples, demand.samples)};
  return demand.samples > 2 ? std::vector{demand.samples, 2} : std::vector{demand.samples};
}

void ProfileScaler::profiled(int samples, std::int64_t elements_per_sample) {
  samples_ = std::max(samples, 1);
  elements_ = most_elements_ = std::max<std::int64_t>(elements_per_sample, 1);
}

// What does not grow with the batch looks too large when a small one is scaled far up.
bool ProfileScaler::is_rough(const Demand& demand, int piece_samples) const {
  return (piece_samples > 0 ? piece_samples : demand.samples) >= 4 * samples_;
}

int ProfileScaler::second_profile(const Demand& demand, int piece_samples) const {
  if (demand.fewest_samples == 0 || !is_rough(demand, piece_samples)) return 0;
  return piece_samples > 0 ? piece_samples : demand.samples;
}

bool ProfileScaler::wants_profile(const Demand& demand, int piece_samples) const {
  const bool has_more_room = demand.room_bytes - room_bytes_ > room_bytes_ / 4;
  return (is_rough(demand, piece_samples) && has_more_room) ||
         demand.elements_per_sample > 2 * elements_;
}

bool ProfileScaler::is_outgrown_by(std::int64_t elements_per_sample) {
  most_elements_ = std::max(most_elements_, elements_per_sample);
  return elements_per_sample > elements_ + elements_ / 10;
}

Situation ProfileScaler::sized(Situation situation, const Demand& demand) const {
  const double longer = 1.0 * std::max<std::int64_t>(demand.elements_per_sample, 1) / elements_;
  // Attention may grow with the square of the length.
  situation.scale = 1.0 * demand.samples / samples_ * longer * std::max(longer, 1.0);
  situation.samples = demand.samples;
  situation.fewest_samples = demand.fewest_samples;
  return situation;
}

}  // namespace vramgov::plan
