#pragma once

#include <memory_resource>
#include <unordered_map>

#include "memory/range_map.h"

namespace vramgov {

// Most of malloc's blocks are gone before anyone asks what overlaps them, so they wait in a hash
// table, which is quicker than keeping them in order. Not thread-safe.
class LazyRangeMap {
 public:
  void add_block(Address start, Bytes size_bytes) {
    Bytes& entry = waiting_[start];
    waiting_bytes_ += size_bytes - entry;
    entry = size_bytes;
  }

  void remove_at(Address start) noexcept {
    if (const auto block = waiting_.find(start); block != waiting_.end()) {
      waiting_bytes_ -= block->second;
      waiting_.erase(block);
    } else {
      sorted_.remove_at(start);
    }
  }

  RangeMap& sorted() {
    for (auto block = waiting_.begin(); block != waiting_.end(); block = waiting_.erase(block)) {
      // Whatever was adopted at this address is gone, or malloc could not have returned it.
      sorted_.replace(block->first, block->second);
      waiting_bytes_ -= block->second;
    }
    return sorted_;
  }

  Bytes total_bytes() const { return sorted_.total_bytes() + waiting_bytes_; }

 private:
  RangeMap sorted_;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::unordered_map<Address, Bytes> waiting_{&nodes_};
  Bytes waiting_bytes_ = 0;
};

}  // namespace vramgov
