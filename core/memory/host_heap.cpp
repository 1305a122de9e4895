#include "memory/host_heap.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

namespace vramgov {

HostHeap::HostHeap(Bytes arena_bytes)
    : arena_(arena_bytes),
      // The kernel refuses a larger block to malloc; the arena would fail only when it is written.
      largest_arena_block_bytes_(physical_ram_bytes()),
      mutex_({.before = [this] { arena_.before_fork(); },
              .in_parent = [this] { arena_.after_fork(); },
              .in_child = [this] { restart_in_child(); }}) {}

void* HostHeap::allocate(Bytes size_bytes, Bytes alignment_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  if (allocated_bytes() + size_bytes > limit_bytes_) {
    refused_bytes_ = allocated_bytes() + size_bytes;
    return nullptr;
  }
  try {
    void* block = take_block(size_bytes, alignment_bytes);
    settle();
    return block;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void* HostHeap::take_block(Bytes size_bytes, Bytes alignment_bytes) {
  if (opens_ > 0 && size_bytes >= kSmallestArenaBlockBytes &&
      size_bytes <= largest_arena_block_bytes_) {
    if (void* block = arena_.allocate(size_bytes, alignment_bytes)) {
      arena_block_bytes_ += size_bytes;
      idle_ = false;
      return block;
    }
  }
  void* block = nullptr;
  if (posix_memalign(&block, alignment_bytes, size_bytes) != 0) return nullptr;
  std::unique_ptr<void, void (*)(void*)> owner(block, std::free);
  // Whatever was adopted at this address is gone, or malloc could not have returned it.
  outside_.replace(reinterpret_cast<Address>(block), size_bytes);
  return owner.release();
}

void HostHeap::deallocate(void* block) noexcept {
  const auto address = reinterpret_cast<Address>(block);
  std::unique_lock guard(mutex_);
  if (arena_.contains(address)) {
    arena_block_bytes_ -= arena_.deallocate(block);
    settle();
  } else {
    outside_.remove_at(address);
    guard.unlock();
    std::free(block);
  }
}

std::uint64_t HostHeap::adopt(Address start, Bytes size_bytes) {
  if (start == 0 || size_bytes <= 0 || arena_.contains(start)) return 0;
  const std::lock_guard guard(mutex_);
  if (outside_.add(start, size_bytes, ++last_ticket_) == 0) return 0;
  settle();
  return last_ticket_;
}

void HostHeap::disown(Address start, Bytes size_bytes, std::uint64_t ticket) {
  const std::lock_guard guard(mutex_);
  if (ticket != 0) outside_.remove_tagged(start, size_bytes, ticket);
}

bool HostHeap::counts(Address address) {
  const std::lock_guard guard(mutex_);
  return arena_.contains(address) || outside_.contains(address);
}

void HostHeap::open() {
  const std::lock_guard guard(mutex_);
  ++opens_;
}

void HostHeap::close() {
  const std::lock_guard guard(mutex_);
  opens_ = std::max(opens_ - 1, 0);
  settle();
}

Usage HostHeap::usage() {
  const std::lock_guard guard(mutex_);
  return {allocated_bytes(), reserved_bytes(), peak_bytes_, refused_bytes_, releases_};
}

Bytes HostHeap::resident_bytes() {
  const std::lock_guard guard(mutex_);
  return arena_.resident_bytes() + outside_.total_bytes();
}

void HostHeap::restart_peak() {
  const std::lock_guard guard(mutex_);
  peak_bytes_ = allocated_bytes();
  refused_bytes_ = 0;
}

void HostHeap::set_limit(Bytes limit_bytes) {
  const std::lock_guard guard(mutex_);
  limit_bytes_ = std::clamp<Bytes>(limit_bytes, 0, kUnlimited);
  settle();
}

void HostHeap::release_cache() {
  trim_malloc();
  const std::lock_guard guard(mutex_);
  trim(kUnlimited);
}

void HostHeap::release_if_idle(Bytes short_bytes) {
  const std::lock_guard guard(mutex_);
  // A heap that is filled to its limit leaves the host short by its slack, and would fault those
  // pages in again after every pause.
  if (std::exchange(idle_, true) && short_bytes > 2 * slack_bytes()) trim(short_bytes);
}

// How far cached pages may take the reserved bytes over the limit. Holes and partly used pages
// would otherwise make a step that just fits fault pages in again each time.
Bytes HostHeap::slack_bytes() const {
  return std::max(16 * kMiB, std::min(reserved_bytes(), limit_bytes_) / 64);
}

// Brings the peak and the cache in line with any change.
void HostHeap::settle() noexcept {
  peak_bytes_ = std::max(peak_bytes_, allocated_bytes());
  trim(opens_ > 0 ? reserved_bytes() - limit_bytes_ - slack_bytes() : kUnlimited);
}

void HostHeap::trim(Bytes wanted_bytes) noexcept {
  if (wanted_bytes > 0 && arena_.cached_bytes() > 0 && arena_.trim(wanted_bytes) > 0) ++releases_;
}

void HostHeap::restart_in_child() noexcept {
  arena_.after_fork();
  opens_ = 0;
  limit_bytes_ = kUnlimited;
  settle();
}

}  // namespace vramgov
