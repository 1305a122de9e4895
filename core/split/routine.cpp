#include "split/routine.h"

#include <algorithm>

namespace vramgov {

bool Routine::is_expected(std::int64_t shape) const {
  const auto repeats = repeats_.find(shape);
  return repeats != repeats_.end() && repeats->second >= repeats_needed_;
}

void Routine::watched(std::int64_t shape, std::uint64_t calls, std::int64_t signature) {
  constexpr std::size_t kMostKept = 1 << 14;
  if (std::max(signatures_.size(), repeats_.size()) >= kMostKept) {
    signatures_.clear();
    repeats_.clear();
  }
  const bool is_new = signatures_.insert_or_assign(calls, signature).second;
  repeats_[shape] = is_new ? 0 : repeats_[shape] + 1;
}

std::optional<std::int64_t> Routine::recall(std::int64_t shape, std::uint64_t calls) {
  if (const auto known = signatures_.find(calls); known != signatures_.end()) {
    ++repeats_[shape];
    return known->second;
  }
  // What has changed for one shape has probably changed for all.
  repeats_.clear();
  repeats_needed_ = std::min<std::int64_t>(4 * repeats_needed_, 1024);
  return std::nullopt;
}

}  // namespace vramgov
