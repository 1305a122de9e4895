#include "split/outline.h"

#include <algorithm>
#include <cmath>

namespace vramgov {
namespace {

// An integer up to this may be a dimension or an index, which trimming does not change.
constexpr std::int64_t kLargestDimension = 4;

bool is_same_number(double left, double right) {
  if (!std::isfinite(right)) return left == right || (std::isnan(left) && std::isnan(right));
  return std::abs(left - right) <= 1e-12 * std::abs(right);
}

}  // namespace

std::vector<int> number_powers(const Outline& large, const Outline& small) {
  std::vector<int> powers(large.numbers.size());
  for (std::size_t i = 0; i < std::min(powers.size(), small.numbers.size()); ++i) {
    if (is_same_number(large.numbers[i], small.numbers[i])) continue;
    powers[i] = std::abs(large.numbers[i]) > std::abs(small.numbers[i]) ? 1 : -1;
  }
  return powers;
}

std::string departure(const Outline& whole, const Outline& part, const std::vector<int>& powers,
                      bool is_trimmed) {
  const std::string samples =
      std::to_string(part.samples) + (part.samples == 1 ? " sample" : " samples");
  if (whole.calls != part.calls || whole.sizes.size() != part.sizes.size() ||
      whole.numbers.size() != part.numbers.size() || whole.numbers.size() != powers.size()) {
    return "the function runs other operators for " + samples + " than for " +
           std::to_string(whole.samples);
  }
  for (std::size_t i = 0; i < whole.sizes.size(); ++i) {
    const double size = whole.sizes[i];
    const double part_size = part.sizes[i];
    const bool follows = size == part_size || size * part.samples == part_size * whole.samples;
    const bool may_be_a_width = is_trimmed && std::abs(whole.sizes[i]) > kLargestDimension;
    if (!follows && !may_be_a_width) {
      return "the function takes samples by their position in the batch, or uses a size that does "
             "not follow their number, for " +
             samples;
    }
  }
  const double share = 1.0 * part.samples / whole.samples;
  for (std::size_t i = 0; i < whole.numbers.size(); ++i) {
    if (!is_same_number(whole.numbers[i] * std::pow(share, powers[i]), part.numbers[i])) {
      return "the function computes with a Python number that is different for " + samples;
    }
  }
  return "";
}

}  // namespace vramgov
