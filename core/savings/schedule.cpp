#include "savings/schedule.h"

#include <algorithm>

namespace vramgov::transfer {

void Schedule::expect(std::vector<Bytes> sizes_bytes) {
  sizes_bytes_ = std::move(sizes_bytes);
  is_ahead_.assign(sizes_bytes_.size(), false);
  next_ = 0;
  ahead_bytes_ = 0;
}

std::vector<int> Schedule::use(int item) {
  if (item >= 0 && item < std::ssize(is_ahead_) && is_ahead_[item]) {
    is_ahead_[item] = false;
    ahead_bytes_ -= sizes_bytes_[item];
  }
  std::vector<int> due;
  for (next_ = std::max(next_, item + 1); next_ < std::ssize(sizes_bytes_); ++next_) {
    const Bytes size_bytes = sizes_bytes_[next_];
    if (size_bytes > window_bytes_) continue;  // it can only come when it is needed
    if (ahead_bytes_ + size_bytes > window_bytes_) break;
    ahead_bytes_ += size_bytes;
    is_ahead_[next_] = true;
    due.push_back(next_);
  }
  return due;
}

int Schedule::send(Bytes size_bytes) {
  sending_.push_back(size_bytes);
  sending_bytes_ += size_bytes;
  int done = 0;
  for (; sending_bytes_ > window_bytes_; ++done) {
    sending_bytes_ -= sending_.front();
    sending_.pop_front();
  }
  return done;
}

}  // namespace vramgov::transfer
