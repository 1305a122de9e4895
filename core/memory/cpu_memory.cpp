#include "memory/cpu_memory.h"

#include <algorithm>

#include "base/rounding.h"
#include "os/clock.h"
#include "os/page_range.h"
#include "torch_abi/torch_hooks.h"

namespace vramgov {

CpuMemory& CpuMemory::attach() {
  // Never destroyed: torch frees tensors until the process is gone.
  static auto* const memory = new CpuMemory;
  hook_torch_cpu(memory->heap_);
  return *memory;
}

CpuMemory::CpuMemory(Bytes arena_bytes, const std::string& root)
    : root_(root),
      heap_(arena_bytes),
      sensor_(root),
      sampler_([this](bool background) { return read(background); }) {}

CpuMemory::CpuMemory() : CpuMemory(round_down(4 * physical_ram_bytes(), kHugePageBytes), "") {}

// The interpreter and the libraries of a job need room too.
Vacancy CpuMemory::vacancy() {
  const HostReading host = HostSensor(root_).read();
  const Bytes other_bytes = heap_.bytes_outside_arena();
  const Bytes arena_bytes = heap_.resident_bytes() - other_bytes;
  const Bytes headroom_bytes = 2 * host.keep_free_bytes;
  const Bytes now_bytes = host.available_bytes + arena_bytes - headroom_bytes;
  return {now_bytes, now_bytes + host.neighbour_bytes, headroom_bytes, other_bytes};
}

// The kernel kills where a driver would refuse, so the budget is what can be had now.
Allowance CpuMemory::completed(const Allowance& allowance) {
  Allowance whole = allowance;
  if (whole.spill_bytes > 0 && whole.budget_bytes == kUnlimited) {
    const Vacancy vacant = vacancy();
    whole.budget_bytes = std::max<Bytes>(vacant.now_bytes + vacant.other_bytes, 0);
  }
  return whole;
}

void CpuMemory::check(const Allowance& allowance) {
  const Bytes total_bytes = HostSensor(root_).read().total_bytes;
  if (allowance.budget_bytes < kUnlimited && allowance.budget_bytes > round_up(total_bytes, kGiB)) {
    throw InvalidInput("A budget of " + format_size(allowance.budget_bytes) + " is more than the " +
                       format_size(total_bytes) +
                       " of RAM. Keep the budget within that, and allow " +
                       "the rest on disk with --spill or spill=.");
  }
  if (allowance.spill_bytes > 0)
    SpillFile::choose_folder(allowance.spill_folder, allowance.spill_bytes);
}

void CpuMemory::open(std::optional<Bytes> keep_free_bytes) {
  keep_free_bytes_ = keep_free_bytes.value_or(-1);
  sampler_.open();
  heap_.open();
}

void CpuMemory::close() {
  heap_.close();
  sampler_.close();
}

Supply CpuMemory::read(bool background) {
  const double now = steady_seconds();
  if (const auto steady = steady_.get(now); steady && !background) return *steady;
  const Supply supply = measure(background);
  background ? steady_.note_background(supply, now) : steady_.note_fresh(supply);
  return supply;
}

Supply CpuMemory::measure(bool background) {
  // With the larger of two looks, pages that we take or return meanwhile are not a neighbour's.
  const Bytes before_bytes = heap_.resident_bytes();
  const HostReading host = sensor_.read();
  Bytes ours_bytes = std::max(before_bytes, heap_.resident_bytes());
  // Tensors mapped from a file are page cache, which counts as available already.
  ours_bytes = std::min(ours_bytes, host.own_bytes.value_or(kUnlimited));

  if (background) {
    const Bytes chosen_bytes = keep_free_bytes_;
    const Bytes keep_free_bytes = chosen_bytes < 0 ? host.keep_free_bytes : chosen_bytes;
    heap_.release_if_idle(keep_free_bytes - host.available_bytes);
  }
  const Bytes now_bytes = host.available_bytes + ours_bytes;
  return {.now_bytes = std::max<Bytes>(now_bytes, 0),
          .alone_bytes = std::max<Bytes>(now_bytes + host.neighbour_bytes, 0),
          .keep_free_bytes = host.keep_free_bytes};
}

}  // namespace vramgov
