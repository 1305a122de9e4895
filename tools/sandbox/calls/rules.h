// What is done about each system call that could change something outside. The rest go ahead.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "sandbox/calls/listings.h"
#include "sandbox/calls/network.h"
#include "sandbox/files/overlay.h"
#include "sandbox/trace/syscall.h"

namespace vramgov::sandbox {

constexpr std::size_t kMostReported = 100;

// All that the supervisor remembers for the command.
struct SandboxState {
  SandboxState(const Scratch& folder, std::vector<std::string> shared, bool is_online)
      : scratch(folder), files(folder, std::move(shared)), online(is_online) {}

  // Notes what the command was kept from, and fails its call.
  [[noreturn]] void block(const std::string& address, int error);

  const Scratch& scratch;
  Overlay files;
  Listings listings;
  Network network;
  std::map<ino_t, Descriptor> socket_folders;
  bool online;
  std::vector<std::string> blocked;
};

using Handler = void (*)(SandboxState&, Syscall&);

// The call goes ahead unseen if these bits of an argument have this value.
struct Exemption {
  int argument = 0;
  std::uint32_t mask = 0;
  std::uint32_t value = 0;
};

struct Rule {
  long number = 0;
  Handler handle = nullptr;  // without one, the call fails with `error`
  Exemption unless = {};
  int error = 0;
};

std::vector<Rule> reading_rules();
std::vector<Rule> writing_rules();
std::vector<Rule> socket_rules();
std::vector<Rule> signal_rules();
std::vector<Rule> all_rules();

}  // namespace vramgov::sandbox
