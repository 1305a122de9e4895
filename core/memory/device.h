// The CPU or a card, as limits, reservations and holders see it.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/readings.h"
#include "memory/heap.h"
#include "memory/sampler.h"

namespace vramgov {

// How large the reservation could be, what it is now included.
struct Vacancy {
  Bytes now_bytes = 0;
  Bytes alone_bytes = 0;     // if every neighbour left
  Bytes headroom_bytes = 0;  // left free for what is not a tensor; already taken off both
  Bytes other_bytes = 0;     // ours, outside the reservation, that a budget has to cover
};

// Thread-safe.
class Device {
 public:
  using Ticket = std::uint64_t;

  virtual ~Device() = default;

  // "cpu" or "cuda:0"
  virtual std::string name() const = 0;
  // The same in every process, whatever devices each can see.
  virtual std::string identity() const = 0;
  // For the CPU, within the limits of the process's control groups.
  virtual Bytes total_bytes() const = 0;
  virtual Heap& heap() = 0;
  virtual Sampler& sampler() = 0;
  virtual Vacancy vacancy() = 0;

  // Throws InvalidInput, with the numbers, if the machine cannot give so much. Takes nothing.
  virtual void check(const Allowance& allowance) = 0;
  // With a budget, if spill needs one on this device.
  virtual Allowance completed(const Allowance& allowance) { return allowance; }
  // Throws Error, saying what is missing, if a reservation cannot go to another process.
  virtual void check_hand_over() {}
  // Frees what a holder has besides its reservation, so that a job can start.
  virtual void make_way() {}

  // The latest limit is in force, within the bound if there is one. Neither checks its argument.
  Ticket limit(const Allowance& allowance);
  void lift(Ticket ticket);
  void bound(const Allowance& allowance);
  Bytes budget_bytes() const { return budget_bytes_; }
  Bytes spill_bytes() const { return spill_bytes_; }

  // The sampler's reading, with the reservation and the allowance.
  Supply supply();

 private:
  using Limits = std::map<Ticket, Allowance>;

  void apply(const std::optional<Allowance>& bound, const Limits& limits);

  std::optional<Allowance> bound_;
  Limits limits_;
  Ticket last_ticket_ = 0;
  std::atomic<Bytes> budget_bytes_ = kUnlimited;
  std::atomic<Bytes> spill_bytes_ = 0;
  std::mutex changing_;
};

}  // namespace vramgov
