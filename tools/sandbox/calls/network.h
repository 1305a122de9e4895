// Who would get what is sent to an address.
#pragma once

#include <netinet/in.h>
#include <sys/types.h>

#include <array>
#include <cstdint>
#include <string>
#include <unordered_set>

namespace vramgov::sandbox {

struct Endpoint {
  std::array<std::uint8_t, 16> address{};  // IPv4 in its mapped form
  std::uint16_t port = 0;

  static Endpoint of(const sockaddr_in& address);
  static Endpoint of(const sockaddr_in6& address);
  std::string text() const;
};

enum class Receiver { nobody, inside, outside, other_machine };

class Network {
 public:
  // Notes a socket of the command's that has an address, or is about to get one.
  void claim(pid_t thread, int descriptor);

  Receiver receiver(const Endpoint& endpoint) const;
  // `name` is spelt as /proc/net/unix does, with @ for NUL.
  Receiver abstract_receiver(const std::string& name) const;

 private:
  std::unordered_set<std::string> inodes_;
};

}  // namespace vramgov::sandbox
