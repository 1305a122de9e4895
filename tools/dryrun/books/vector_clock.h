#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace vramgov::dryrun {

using StreamId = std::uintptr_t;

// A copy's place in time: its stream, and its number among all copies of the process.
struct Timestamp {
  StreamId stream = 0;
  std::uint64_t number = 0;

  auto operator<=>(const Timestamp&) const = default;
};

// The copies that happen before some point: for each stream, the number of the last.
class VectorClock {
 public:
  // A copy is complete once so many later ones are queued, so a clock can forget it.
  static constexpr std::uint64_t kQueueLength = 16384;

  bool covers(const Timestamp& copy) const {
    const auto at = last_.find(copy.stream);
    return at != last_.end() && at->second >= copy.number;
  }

  void advance(const Timestamp& copy) { last_[copy.stream] = copy.number; }

  void join(const VectorClock& other) {
    std::uint64_t newest = 0;
    for (const auto& [stream, number] : other.last_) {
      last_[stream] = std::max(last_[stream], number);
      newest = std::max(newest, number);
    }
    std::erase_if(last_, [&](const auto& entry) { return entry.second + kQueueLength <= newest; });
  }

  const std::map<StreamId, std::uint64_t>& entries() const { return last_; }

 private:
  std::map<StreamId, std::uint64_t> last_;
};

}  // namespace vramgov::dryrun
