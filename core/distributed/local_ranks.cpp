#include "distributed/local_ranks.h"

#include <array>
#include <utility>

namespace vramgov {

LocalRanks::LocalRanks(std::string name, int rank, int size)
    : name_(std::move(name)),
      rank_(rank),
      listener_(LocalSocket::listen(name_of(rank))),
      peers_(size) {}

bool LocalRanks::call() {
  for (int other = 0; other < rank_; ++other) {
    std::optional<LocalSocket> peer = LocalSocket::connect(name_of(other));
    if (!peer) return false;
    peer->send(std::array<std::int64_t, 1>{rank_});
    peers_[other] = peer->release();
  }
  return listener_.has_value();
}

RankLinks LocalRanks::answer(double patience_seconds) {
  for (auto missing = std::ssize(peers_) - rank_ - 1; missing > 0; --missing) {
    std::optional<LocalSocket> peer = listener_ ? listener_->accept() : std::nullopt;
    if (!peer) throw HungUp();
    const std::int64_t other = peer->receive().numbers[0];
    peers_.at(other) = peer->release();
  }
  listener_.reset();
  return {std::move(peers_), rank_, patience_seconds};
}

}  // namespace vramgov
