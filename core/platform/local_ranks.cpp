#include "platform/local_ranks.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <utility>

namespace vramgov {
namespace {

// A packet starts with one of these.
constexpr std::byte kWords{1};
constexpr std::byte kData{2};
constexpr std::size_t kPacketBytes = 32768;
// Ranks in step arrive within moments of each other, sooner than a sleeping core wakes.
constexpr std::chrono::microseconds kWakefulTime(300);

struct Packet {
  Packet(std::byte first, std::span<const std::byte> rest)
      : kind(first), size_bytes(std::min(rest.size(), kPacketBytes)) {
    parts = {{{&kind, 1}, {const_cast<std::byte*>(rest.data()), size_bytes}}};
    header.msg_iov = parts.data();
    header.msg_iovlen = parts.size();
  }

  std::byte kind;
  std::size_t size_bytes;
  std::array<iovec, 2> parts{};
  msghdr header{};
};

// These return the bytes that they have moved, and never wait.
std::size_t send_packet(int socket, std::byte kind, std::span<const std::byte> rest) {
  const Packet packet(kind, rest);
  if (sendmsg(socket, &packet.header, MSG_DONTWAIT | MSG_NOSIGNAL) > 0) return packet.size_bytes;
  if (errno == EAGAIN) return 0;
  if (errno == EPIPE || errno == ECONNRESET) throw HungUp();
  throw system_failure("Cannot reach another rank");
}

std::size_t receive_packet(int socket, std::byte kind, std::span<std::byte> rest) {
  Packet packet({}, rest);
  const ssize_t length = recvmsg(socket, &packet.header, MSG_DONTWAIT | MSG_TRUNC);
  if (length < 0 && errno == EAGAIN) return 0;
  if (length <= 0) throw HungUp();
  if (packet.kind != kind || std::cmp_not_equal(length - 1, packet.size_bytes)) {
    throw Error("It has sent something else than this rank expects.");
  }
  return packet.size_bytes;
}

}  // namespace

LocalRanks::LocalRanks(std::string name, int rank, int size, double patience_seconds)
    : name_(std::move(name)),
      rank_(rank),
      patience_seconds_(patience_seconds),
      pid_(getpid()),
      listener_(LocalSocket::listen(name_of(rank))),
      peers_(size) {}

bool LocalRanks::call() {
  for (int other = 0; other < rank_; ++other) {
    std::optional<LocalSocket>& peer = peers_[other] = LocalSocket::connect(name_of(other));
    if (!peer) return false;
    peer->send(std::array<std::int64_t, 1>{rank_});
  }
  return listener_.has_value();
}

void LocalRanks::answer() {
  for (auto missing = std::ssize(peers_) - rank_ - 1; missing > 0; --missing) {
    std::optional<LocalSocket> peer = listener_ ? listener_->accept() : std::nullopt;
    if (!peer) throw HungUp();
    const std::int64_t other = peer->receive().numbers[0];
    peers_.at(other) = std::move(peer);
  }
  listener_.reset();
}

void LocalRanks::exchange(std::span<const std::int64_t> said, std::span<std::int64_t> table) {
  const int size = static_cast<int>(peers_.size());
  const std::size_t row = said.size() / size;
  std::ranges::copy(said.subspan(rank_ * row, row), &table[rank_ * row]);
  for (int other = 0; other < size; ++other) {
    if (other != rank_) carry(kWords, as_bytes(said.subspan(other * row, row)), other, {}, other);
  }
  for (int other = 0; other < size; ++other) {
    const std::span place = as_writable_bytes(table.subspan(other * row, row));
    if (other != rank_) carry(kWords, {}, other, place, other);
  }
}

void LocalRanks::trade(std::span<const std::byte> given, int target, std::span<std::byte> taken,
                       int source) {
  carry(kData, given, target, taken, source);
}

int LocalRanks::socket_of(int rank) const {
  const std::optional<LocalSocket>& peer = peers_.at(rank);
  if (!peer) throw HungUp();
  return peer->descriptor().number();
}

void LocalRanks::carry(std::byte kind, std::span<const std::byte> given, int target,
                       std::span<std::byte> taken, int source) try {
  const int out = socket_of(target);
  const int in = socket_of(source);
  auto moved_at = std::chrono::steady_clock::now();
  while (!given.empty() || !taken.empty()) {
    const std::size_t sent = given.empty() ? 0 : send_packet(out, kind, given);
    const std::size_t received = taken.empty() ? 0 : receive_packet(in, kind, taken);
    given = given.subspan(sent);
    taken = taken.subspan(received);
    const auto now = std::chrono::steady_clock::now();
    if (sent + received > 0) {
      moved_at = now;
    } else if (now - moved_at < kWakefulTime) {
      sched_yield();
    } else if (now - moved_at < std::chrono::duration<double>(patience_seconds_)) {
      std::array<pollfd, 2> watched{
          {{given.empty() ? -1 : out, POLLOUT, 0}, {taken.empty() ? -1 : in, POLLIN, 0}}};
      poll(watched.data(), watched.size(), 100);
    } else {
      throw Error("The process group's timeout has passed.");
    }
  }
} catch (const Error&) {
  hang_up();  // or a late answer would pass for that to the next message
  throw;
}

void LocalRanks::hang_up() {
  for (std::optional<LocalSocket>& peer : peers_) {
    if (peer && getpid() == pid_) peer->shut();
    peer.reset();
  }
}

}  // namespace vramgov
