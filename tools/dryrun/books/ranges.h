#pragma once

#include <cstddef>
#include <map>

#include "dryrun/books/shadow_memory.h"

namespace vramgov::dryrun {

// Address ranges that do not overlap, by their start. A `Range` has a member `bytes`.
template <class Range>
using Ranges = std::map<Address, Range>;

// The range that contains `address`, or the end.
template <class Map>
auto containing(Map& ranges, Address address) {
  auto at = ranges.upper_bound(address);
  if (at == ranges.begin()) return ranges.end();
  --at;
  return address - at->first < at->second.bytes ? at : ranges.end();
}

template <class Range>
bool overlaps(const Ranges<Range>& ranges, Address start, std::size_t bytes) {
  const auto next = ranges.lower_bound(start);
  return containing(ranges, start) != ranges.end() ||
         (next != ranges.end() && next->first - start < bytes);
}

}  // namespace vramgov::dryrun
