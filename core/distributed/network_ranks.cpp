#include "distributed/network_ranks.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string_view>
#include <utility>

#include "os/clock.h"
#include "os/local_socket.h"

namespace vramgov {
namespace {

using Contact = NetworkRanks::Contact;

constexpr double kDialSeconds = 10;
constexpr std::size_t kAddressWords = sizeof(sockaddr_in6) / sizeof(std::uint32_t);

struct Greeting {
  Contact of_callee;
  std::int32_t caller;
};

Descriptor tcp_socket(const sockaddr& address) {
  if (address.sa_family != AF_INET && address.sa_family != AF_INET6) return Descriptor();
  Descriptor made(socket(address.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int on = 1;  // which accepted sockets inherit
  setsockopt(made.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return made;
}

socklen_t length_of(const sockaddr& address) {
  return address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

Descriptor listen_at(const sockaddr& address) {
  Descriptor socket = tcp_socket(address);
  const bool listens = socket && bind(socket.number(), &address, length_of(address)) == 0 &&
                       listen(socket.number(), SOMAXCONN) == 0;
  return listens ? std::move(socket) : Descriptor();
}

Descriptor listen_on_interface(std::string_view name) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return Descriptor();
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  Descriptor socket;
  for (const ifaddrs* one = first; one != nullptr && !socket; one = one->ifa_next) {
    if (one->ifa_addr != nullptr && one->ifa_name == name) socket = listen_at(*one->ifa_addr);
  }
  return socket;
}

Descriptor listen_by_host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  addrinfo* first = nullptr;
  if (getaddrinfo(name.data(), nullptr, nullptr, &first) != 0) return Descriptor();
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  Descriptor socket;
  for (const addrinfo* one = first; one != nullptr && !socket; one = one->ai_next) {
    socket = listen_at(*one->ai_addr);
  }
  return socket;
}

Descriptor listen_beside_gloo() {
  const char* transport = std::getenv("GLOO_DEVICE_TRANSPORT");
  if (transport != nullptr && std::string_view(transport) != "TCP") return Descriptor();
  const char* name = std::getenv("GLOO_SOCKET_IFNAME");
  return name != nullptr && *name != 0 ? listen_on_interface(name) : listen_by_host_name();
}

Descriptor dial(const Greeting& greeting, double deadline_seconds) {
  sockaddr_storage storage{};
  std::memcpy(&storage, greeting.of_callee.data(), sizeof(sockaddr_in6));
  const auto& address = reinterpret_cast<const sockaddr&>(storage);
  Descriptor socket = tcp_socket(address);
  if (connect(socket.number(), &address, length_of(address)) != 0 && errno != EINPROGRESS) {
    return Descriptor();
  }
  pollfd watched{socket.number(), POLLOUT, 0};
  while (poll(&watched, 1, 100) <= 0 && steady_seconds() < deadline_seconds) {
  }
  const bool greeted = send(socket.number(), &greeting, sizeof greeting, MSG_NOSIGNAL) > 0;
  return greeted ? std::move(socket) : Descriptor();
}

}  // namespace

NetworkRanks::NetworkRanks(int rank, int size)
    : rank_(rank),
      listener_(size <= kMostRanks ? listen_beside_gloo() : Descriptor()),
      peers_(size) {
  socklen_t length = sizeof(sockaddr_in6);
  getsockname(listener_.number(), reinterpret_cast<sockaddr*>(contact_.data()), &length);
  std::random_device entropy;
  std::generate(contact_.begin() + kAddressWords, contact_.end(), std::ref(entropy));
}

bool NetworkRanks::call(const std::vector<Contact>& contacts) {
  const double deadline_seconds = steady_seconds() + kDialSeconds;
  for (int other = 0; other < rank_ && listener_; ++other) {
    peers_[other] = dial({contacts.at(other), rank_}, deadline_seconds);
    if (!peers_[other]) return false;
  }
  return static_cast<bool>(listener_);
}

// A stranger who calls and says nothing holds up nobody.
std::optional<RankLinks> NetworkRanks::answer(double patience_seconds) {
  const double deadline_seconds = steady_seconds() + kDialSeconds;
  const auto is_missing = [](const Descriptor& peer) { return !peer; };
  std::vector<Descriptor> callers;
  while (std::any_of(peers_.begin() + rank_ + 1, peers_.end(), is_missing)) {
    if (steady_seconds() > deadline_seconds) return std::nullopt;
    Descriptor caller(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
    if (caller) {
      callers.push_back(std::move(caller));
    } else if (errno == EMFILE || errno == ENFILE) {
      return std::nullopt;
    } else {
      wait_for_any({&listener_}, 0.001);
    }
    for (auto one = callers.begin(); one != callers.end();) {
      one = admit(*one) ? callers.erase(one) : one + 1;
    }
  }
  listener_ = Descriptor();
  return RankLinks(std::move(peers_), rank_, patience_seconds);
}

bool NetworkRanks::admit(Descriptor& caller) {
  Greeting greeting{};
  const ssize_t length = recv(caller.number(), &greeting, sizeof greeting, MSG_DONTWAIT | MSG_PEEK);
  if (std::cmp_less(length, sizeof greeting)) return length == 0 || (length < 0 && errno != EAGAIN);
  if (greeting.of_callee == contact_ && greeting.caller > rank_ &&
      greeting.caller < std::ssize(peers_)) {
    recv(caller.number(), &greeting, sizeof greeting, 0);
    peers_[greeting.caller] = std::move(caller);
  }
  return true;
}

}  // namespace vramgov
