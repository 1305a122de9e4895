// Messages and descriptors between one user's processes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/descriptor.h"

namespace vramgov {

struct HungUp : Error {
  HungUp() : Error("The other process is gone.") {}
};

struct Message {
  // The kernel passes no more descriptors at once.
  static constexpr std::size_t kMostEntries = 250;

  std::vector<std::int64_t> numbers;  // at least one
  std::vector<Descriptor> descriptors = {};
};

// Names are in the kernel's abstract space, so a process that is killed leaves none behind. Anyone
// can reach such a name, so both ends ask the kernel whose the other is.
class LocalSocket {
 public:
  // Nothing if the name is taken.
  static std::optional<LocalSocket> listen(const std::string& name);
  // Nothing unless a process of this user listens there.
  static std::optional<LocalSocket> connect(const std::string& name);
  // Nothing unless a process of this user is calling.
  std::optional<LocalSocket> accept() const;

  // These throw HungUp if the other end is gone, and Error if it is silent for long.
  void send(std::span<const std::int64_t> numbers,
            std::span<const Descriptor> descriptors = {}) const;
  // By default it allows for a job that makes its CUDA context between two messages.
  Message receive(double patience_seconds = 60) const;
  // Wakes whoever waits for it, and takes no more calls.
  void shut() const;

  int peer_pid() const { return peer_pid_; }
  const Descriptor& descriptor() const { return socket_; }
  Descriptor release() { return std::move(socket_); }

 private:
  explicit LocalSocket(Descriptor socket, int peer_pid = 0)
      : socket_(std::move(socket)), peer_pid_(peer_pid) {}
  static std::optional<LocalSocket> if_ours(Descriptor socket);

  Descriptor socket_;
  int peer_pid_;
};

// Returns when one of them can be read, a signal arrives, or the time is over.
void wait_for_any(const std::vector<const Descriptor*>& descriptors, double seconds);

}  // namespace vramgov
