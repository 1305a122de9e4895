#include "dryrun/books/pinned_memory.h"

#include <sys/mman.h>

#include "dryrun/books/status.h"

namespace vramgov::dryrun {

void* PinnedMemory::allocate(std::size_t bytes) {
  charge(bytes);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    ledger_.give(Ledger::kHost, bytes);
    throw Failure{kOutOfMemory};
  }
  // One poisoned page would take a huge one.
  madvise(start, bytes, MADV_NOHUGEPAGE);
  blocks_[reinterpret_cast<Address>(start)] = {bytes, true};
  return start;
}

void PinnedMemory::free(void* start) {
  const auto at = blocks_.find(reinterpret_cast<Address>(start));
  require(at != blocks_.end() && at->second.owned);
  munmap(start, at->second.bytes);
  ledger_.give(Ledger::kHost, at->second.bytes);
  blocks_.erase(at);
}

void PinnedMemory::pin(Address start, std::size_t bytes) {
  require(start != 0 && bytes > 0);
  require(!overlaps(blocks_, start, bytes), kAlreadyRegistered);
  charge(bytes);
  blocks_[start] = {bytes, false};
}

void PinnedMemory::unpin(Address start) {
  const auto at = blocks_.find(start);
  require(at != blocks_.end() && !at->second.owned, kNotRegistered);
  ledger_.give(Ledger::kHost, at->second.bytes);
  blocks_.erase(at);
}

bool PinnedMemory::contains(Address start, std::size_t bytes) const {
  const auto at = containing(blocks_, start);
  if (at == blocks_.end()) return false;
  require(bytes <= at->first + at->second.bytes - start);
  return true;
}

bool PinnedMemory::owns(Address address) const {
  const auto at = containing(blocks_, address);
  return at != blocks_.end() && at->second.owned;
}

void PinnedMemory::charge(std::size_t bytes) {
  require(bytes < kUnlimited && ledger_.take(Ledger::kHost, bytes), kOutOfMemory);
}

}  // namespace vramgov::dryrun
