// Links ranks that share a host and a user.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/rank_links.h"
#include "os/local_socket.h"

namespace vramgov {

// All ranks construct it, then all call, then all answer.
class LocalRanks {
 public:
  // `name` is the same on all ranks, and no other job's.
  LocalRanks(std::string name, int rank, int size);
  LocalRanks(LocalRanks&&) = default;

  // Whether this rank listens, and has reached all those before it. One that is on another host,
  // in another network namespace or of another user cannot be reached.
  bool call();
  // Once `call` has succeeded on every rank. Throws Error if one has gone since.
  RankLinks answer(double patience_seconds);

 private:
  std::string name_of(int rank) const { return name_ + "/" + std::to_string(rank); }

  std::string name_;
  int rank_;
  std::optional<LocalSocket> listener_;
  std::vector<Descriptor> peers_;
};

}  // namespace vramgov
