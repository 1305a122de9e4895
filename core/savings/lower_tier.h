// Where savings put tensors: host memory beneath a GPU, and temporary files beneath the CPU.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "savings/slab_pool.h"

namespace vramgov::transfer {

struct HostBudget {
  std::optional<Bytes> bytes;  // by default, a share of what there is
  std::string spill_folder;    // for what goes beyond it; empty for none
};

struct LowerTierUsage {
  Bytes pinned_bytes = 0;
  Bytes pageable_bytes = 0;   // beneath the CPU, in temporary files
  Bytes file_bytes = 0;       // in a spill folder
  Bytes stored_bytes = 0;     // of tensors, in all of those
  Bytes peak_host_bytes = 0;  // pinned and pageable, since the first of the budgets was opened
};

// A budget covers the process, so the smallest of those that are open holds. With none open,
// memory goes back as soon as it is free. Thread-safe.
class LowerTier {
 public:
  static LowerTier& beneath(bool gpu);

  // Without a budget, it takes `default_share` of what the backing has.
  LowerTier(std::unique_ptr<Backing> backing, double default_share);

  // Throws InvalidInput if the folder is of no use. Returns a ticket for `close`.
  int open(const HostBudget& budget);
  void close(int ticket);

  // How much more it can store, if that frees `own_bytes` of the process's RAM, as moving a model
  // that is on the host does.
  Bytes room_bytes(Bytes own_bytes);
  // What the budget leaves beside what it holds and what the heap has spilled, without any spill
  // folder.
  Bytes unused_budget_bytes(Bytes spilled_bytes);
  // A sentence for an error: what limits it, and how to get more.
  std::string describe(Bytes own_bytes);
  LowerTierUsage usage();

  // Null if there is no room, or would not be `spare_bytes` left by the last `room_bytes`.
  std::byte* take(const BufferRequest& request, Bytes spare_bytes);
  void give(std::byte* start) noexcept;
  bool contains(const std::byte* address);

  void end_step();
  void release_idle();

 private:
  std::optional<Bytes> budget_bytes() const;
  Bytes capacity_bytes(Bytes own_bytes);
  SlabPool* spill_pool();
  SlabPool* holder_of(const std::byte* address);
  template <class Visit>
  void each_pool(const Visit& visit);

  std::mutex mutex_;
  SlabPool host_;
  std::map<std::string, SlabPool> files_;  // by folder
  double default_share_;
  std::map<int, HostBudget> budgets_;
  int last_ticket_ = 0;
  Bytes last_capacity_bytes_ = kUnlimited;
  Bytes peak_host_bytes_ = 0;
  int pid_;
};

// What the gradients that are on their way to being added up take, at most, beside one more.
Bytes accumulation_window_bytes(Bytes gradient_bytes);
// The part of the lower tier's room that a plan may fill.
Bytes plannable_bytes(Bytes room_bytes, Bytes gradient_bytes, Bytes largest_gradient_bytes);

}  // namespace vramgov::transfer
