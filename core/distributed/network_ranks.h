// Links ranks on several hosts over TCP.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "distributed/rank_links.h"
#include "os/descriptor.h"

namespace vramgov {

// All ranks construct it, tell each other their contacts, call, and answer. Until then each one
// listens where gloo does, and takes only callers that know the secret in its contact.
class NetworkRanks {
 public:
  // Each takes a descriptor, beside those of gloo.
  static constexpr int kMostRanks = 128;
  using Contact = std::array<std::uint32_t, 11>;  // a socket's address, and the secret

  // It does not listen if there are too many ranks, or gloo is set to use several interfaces or
  // anything but plain TCP.
  NetworkRanks(int rank, int size);
  NetworkRanks(NetworkRanks&&) = default;

  const Contact& contact() const { return contact_; }
  // Whether this rank listens, and has reached all those before it within a few seconds.
  bool call(const std::vector<Contact>& contacts);
  // Once `call` has succeeded on every rank. Nothing if a call does not arrive or cannot be taken.
  std::optional<RankLinks> answer(double patience_seconds);

 private:
  // Says whether the caller is done with: it has been admitted, or never will be.
  bool admit(Descriptor& caller);

  int rank_;
  Descriptor listener_;
  Contact contact_{};
  std::vector<Descriptor> peers_;
};

}  // namespace vramgov
