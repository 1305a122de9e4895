// Carries the messages of ranks that share a host. Through torch's groups, each one would pass two
// more threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "platform/local_socket.h"

namespace vramgov {

// All ranks construct it, then all call, then all answer. Not thread-safe.
class LocalRanks {
 public:
  // `name` is the same on all ranks, and no other job's.
  LocalRanks(std::string name, int rank, int size, double patience_seconds);

  // Whether this rank listens, and has reached all those before it. One that is on another host,
  // in another network namespace or of another user cannot be reached.
  bool call();
  // Once `call` has succeeded on every rank. Throws Error if one has gone since.
  void answer();

  // These throw Error if a rank is gone, silent for too long or in the other call, and so does
  // every later one that involves this rank.
  // Sends each rank its row of `said`, and fills each one's row of `table`.
  void exchange(std::span<const std::int64_t> said, std::span<std::int64_t> table);
  // Sends to one rank while it receives from another, or the same.
  void trade(std::span<const std::byte> given, int target, std::span<std::byte> taken, int source);

  // Ranks that wait for this one get an error, even if a forked child still has its sockets.
  void hang_up();

 private:
  std::string name_of(int rank) const { return name_ + "/" + std::to_string(rank); }
  int socket_of(int rank) const;
  void carry(std::byte kind, std::span<const std::byte> given, int target,
             std::span<std::byte> taken, int source);

  std::string name_;
  int rank_;
  double patience_seconds_;
  int pid_;
  std::optional<LocalSocket> listener_;
  std::vector<std::optional<LocalSocket>> peers_;  // by rank
};

}  // namespace vramgov
