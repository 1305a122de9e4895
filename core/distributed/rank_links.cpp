#include "distributed/rank_links.h"

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <utility>

#include "os/local_socket.h"

namespace vramgov {
namespace {

// Local sockets keep packets apart, so both ends must cut a message alike.
constexpr std::size_t kPacketBytes = 32768;
// Ranks in step arrive within moments of each other, sooner than a sleeping core wakes.
constexpr std::chrono::microseconds kWakefulTime(300);

// What is left to move of one message: a header with its size and kind, and then its bytes.
// `send` and `receive` say whether they have moved any, and never wait.
class Flow {
 public:
  Flow(int socket, std::uint8_t kind, std::span<const std::byte> body)
      : socket_(socket),
        expected_(body.size() << 8U | kind),
        header_(expected_),
        header_left_(body.empty() ? 0 : sizeof header_),
        body_(body) {}

  bool is_done() const { return body_.empty(); }
  pollfd waiting_for(short event) const { return {is_done() ? -1 : socket_, event, 0}; }

  bool send() {
    return move(
        [&](msghdr& parts) { return sendmsg(socket_, &parts, MSG_DONTWAIT | MSG_NOSIGNAL); });
  }

  bool receive() {
    const bool moved = move([&](msghdr& parts) { return recvmsg(socket_, &parts, MSG_DONTWAIT); });
    if (header_ != expected_) throw Error("It has sent something else than this rank expects.");
    return moved;
  }

 private:
  template <class Call>
  bool move(const Call& call) {
    if (is_done()) return false;
    std::array<iovec, 2> parts{
        {{reinterpret_cast<std::byte*>(&header_ + 1) - header_left_, header_left_},
         {const_cast<std::byte*>(body_.data()), std::min(body_.size(), kPacketBytes)}}};
    msghdr message{};
    message.msg_iov = parts.data();
    message.msg_iovlen = parts.size();
    const ssize_t length = call(message);
    if (length < 0 && errno == EAGAIN) return false;
    if (length == 0 || (length < 0 && (errno == EPIPE || errno == ECONNRESET))) throw HungUp();
    if (length < 0) throw system_failure("Cannot reach another rank");
    const std::size_t of_header = std::min<std::size_t>(length, header_left_);
    header_left_ -= of_header;
    body_ = body_.subspan(length - of_header);
    return true;
  }

  int socket_;
  std::uint64_t expected_;
  std::uint64_t header_;
  std::size_t header_left_;
  std::span<const std::byte> body_;
};

}  // namespace

RankLinks::RankLinks(std::vector<Descriptor> peers, int rank, double patience_seconds)
    : peers_(std::move(peers)), rank_(rank), patience_seconds_(patience_seconds), pid_(getpid()) {}

void RankLinks::exchange(std::span<const std::int64_t> said, std::span<std::int64_t> table) {
  const int size = static_cast<int>(peers_.size());
  const std::size_t row = said.size() / size;
  std::ranges::copy(said.subspan(rank_ * row, row), &table[rank_ * row]);
  for (int other = 0; other < size; ++other) {
    if (other != rank_)
      carry(Kind::kWords, as_bytes(said.subspan(other * row, row)), other, {}, other);
  }
  for (int other = 0; other < size; ++other) {
    const std::span place = as_writable_bytes(table.subspan(other * row, row));
    if (other != rank_) carry(Kind::kWords, {}, other, place, other);
  }
}

void RankLinks::trade(std::span<const std::byte> given, int target, std::span<std::byte> taken,
                      int source) {
  carry(Kind::kData, given, target, taken, source);
}

int RankLinks::socket_of(int rank) const {
  if (!peers_.at(rank)) throw HungUp();
  return peers_[rank].number();
}

void RankLinks::carry(Kind kind, std::span<const std::byte> given, int target,
                      std::span<std::byte> taken, int source) try {
  Flow out(socket_of(target), static_cast<std::uint8_t>(kind), given);
  Flow in(socket_of(source), static_cast<std::uint8_t>(kind), taken);
  // TCP would take a message for a rank that has given up, as if the meeting had been held.
  if (pollfd end = out.waiting_for(POLLRDHUP); poll(&end, 1, 0) > 0) throw HungUp();
  auto moved_at = std::chrono::steady_clock::now();
  while (!out.is_done() || !in.is_done()) {
    const bool has_sent = out.send();
    const bool has_received = in.receive();
    const auto now = std::chrono::steady_clock::now();
    if (has_sent || has_received) {
      moved_at = now;
    } else if (now - moved_at < kWakefulTime) {
      sched_yield();
    } else if (now - moved_at < std::chrono::duration<double>(patience_seconds_)) {
      std::array watched{out.waiting_for(POLLOUT), in.waiting_for(POLLIN)};
      poll(watched.data(), watched.size(), 100);
    } else {
      throw Error("The process group's timeout has passed.");
    }
  }
} catch (const Error&) {
  hang_up();  // or a late answer would pass for that to the next message
  throw;
}

void RankLinks::hang_up() {
  for (Descriptor& peer : peers_) {
    if (peer && getpid() == pid_) shutdown(peer.number(), SHUT_RDWR);
    peer = Descriptor();
  }
}

}  // namespace vramgov
