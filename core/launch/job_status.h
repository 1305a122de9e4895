// What `vramgov run` tells the processes of its job, and what they tell it.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "memory/heap.h"

namespace vramgov {

// Goes down in the environment, so a limit holds even in a process that outlives `run`.
struct Terms {
  std::string text() const;
  static Terms from_text(const std::string& text);

  std::string name;  // of the board, and the scope of the job's own reservation
  std::string board_path;
  Allowance allowance;
  // The identities of the devices, in the order of the board's tallies.
  std::vector<std::string> devices;
  bool any_card = false;  // whether cards that are not listed are covered too
};

// Comes back in shared memory, so that it survives a process that is killed.
struct JobStatus {
  static constexpr std::size_t kMostDevices = 64;

  // One process on one device.
  struct Seat {
    void vacate();

    std::atomic<int> pid;  // 0 while it is free
    std::atomic<std::size_t> device;
    Gauge gauge;
  };

  // Why a process ran out of memory.
  struct Autopsy {
    std::string text;
    std::string json;
  };

  // Null if all are taken.
  Gauge* take_seat(std::size_t device);
  // Does nothing if one is there already, or if it is too long.
  void leave(const Autopsy& autopsy);
  std::optional<Autopsy> take_autopsy();

  std::atomic<bool> python_started;  // first, where sitecustomize.py sets it
  std::atomic<int> members;          // that have imported torch
  std::atomic<int> failures;
  std::array<Tally, kMostDevices + 1> tallies;  // the last is for cards that are not listed
  std::array<Seat, 1024> seats;
  std::atomic<int> autopsy_state;
  std::array<char, 64 * kKiB> autopsy_texts;  // each ends with a zero
};

}  // namespace vramgov
