// Carries the messages between ranks. Through torch's groups, each one would pass two more threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "os/descriptor.h"

namespace vramgov {

// Not thread-safe.
class RankLinks {
 public:
  // `peers` has a connected socket for each rank but this one.
  RankLinks(std::vector<Descriptor> peers, int rank, double patience_seconds);
  RankLinks(RankLinks&&) = default;

  // These throw Error if a rank is gone, silent for too long or in the other call, and so does
  // every later one that involves this rank.
  // Sends each rank its row of `said`, and fills each one's row of `table`.
  void exchange(std::span<const std::int64_t> said, std::span<std::int64_t> table);
  // Sends to one rank while it receives from another, or the same.
  void trade(std::span<const std::byte> given, int target, std::span<std::byte> taken, int source);

  // Ranks that wait for this one get an error, even if a forked child still has its sockets.
  void hang_up();

 private:
  enum class Kind : std::uint8_t { kWords, kData };

  int socket_of(int rank) const;
  void carry(Kind kind, std::span<const std::byte> given, int target, std::span<std::byte> taken,
             int source);

  std::vector<Descriptor> peers_;
  int rank_;
  double patience_seconds_;
  int pid_;
};

}  // namespace vramgov
