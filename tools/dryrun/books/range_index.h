#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "dryrun/books/shadow_memory.h"

namespace vramgov::dryrun {

// Numbered address ranges that may overlap. They are grouped by size, since the size bounds how
// far below an address a range that reaches it can start.
class RangeIndex {
 public:
  void insert(Address start, std::size_t bytes, std::uint64_t number) {
    by_size_[std::bit_ceil(bytes)][{start, number}] = bytes;
  }

  void erase(Address start, std::size_t bytes, std::uint64_t number) {
    const auto group = by_size_.find(std::bit_ceil(bytes));
    group->second.erase({start, number});
    if (group->second.empty()) by_size_.erase(group);
  }

  // In ascending order.
  std::vector<std::uint64_t> overlapping(Address start, std::size_t bytes) const {
    std::vector<std::uint64_t> numbers;
    if (bytes == 0) return numbers;
    for (const auto& [longest, ranges] : by_size_) {
      auto at = ranges.lower_bound({start - std::min(start, longest), 0});
      for (; at != ranges.end() && at->first.first < start + bytes; ++at) {
        if (at->first.first + at->second > start) numbers.push_back(at->first.second);
      }
    }
    std::ranges::sort(numbers);
    return numbers;
  }

 private:
  std::map<std::size_t, std::map<std::pair<Address, std::uint64_t>, std::size_t>> by_size_;
};

}  // namespace vramgov::dryrun
