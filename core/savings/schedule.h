// When tensors travel between the tiers, so that copies overlap computation in bounded memory.
#pragma once

#include <deque>
#include <vector>

#include "base/units.h"

namespace vramgov::transfer {

// At most a window's bytes are fetched ahead of their use, and as many are still being sent. Not
// thread-safe.
class Schedule {
 public:
  explicit Schedule(Bytes window_bytes) : window_bytes_(window_bytes) {}

  // The sizes of the items that will be used, in that order. Items are named by their positions.
  void expect(std::vector<Bytes> sizes_bytes);
  // The item is being used, or with -1 the first soon will. Returns those to start fetching.
  std::vector<int> use(int item);
  // A copy has started. Returns how many of the oldest ones to wait for, and let go of.
  int send(Bytes size_bytes);
  void forget_sends() {
    sending_.clear();
    sending_bytes_ = 0;
  }

 private:
  Bytes window_bytes_;
  std::vector<Bytes> sizes_bytes_;
  std::vector<bool> is_ahead_;
  int next_ = 0;
  Bytes ahead_bytes_ = 0;
  std::deque<Bytes> sending_;
  Bytes sending_bytes_ = 0;
};

}  // namespace vramgov::transfer
