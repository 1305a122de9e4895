#pragma once

#include <sys/mman.h>

#include <cstddef>

#include "dryrun/books/ranges.h"
#include "dryrun/books/status.h"

namespace vramgov::dryrun {

// Host memory that CUDA knows of. Nothing is locked, so a page costs RAM only once it is touched.
class PinnedMemory {
 public:
  void* allocate(std::size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, kOutOfMemory);
    blocks_[reinterpret_cast<Address>(start)] = {bytes, true};
    return start;
  }

  void free(void* start) {
    const auto at = blocks_.find(reinterpret_cast<Address>(start));
    require(at != blocks_.end() && at->second.owned);
    munmap(start, at->second.bytes);
    blocks_.erase(at);
  }

  void pin(Address start, std::size_t bytes) {
    require(start != 0 && bytes > 0);
    require(!overlaps(blocks_, start, bytes), kAlreadyRegistered);
    blocks_[start] = {bytes, false};
  }

  void unpin(Address start) {
    const auto at = blocks_.find(start);
    require(at != blocks_.end() && !at->second.owned, kNotRegistered);
    blocks_.erase(at);
  }

  bool contains(Address address) const { return containing(blocks_, address) != blocks_.end(); }

 private:
  struct Block {
    std::size_t bytes;
    bool owned;
  };

  Ranges<Block> blocks_;
};

}  // namespace vramgov::dryrun
