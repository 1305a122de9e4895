#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>

#include "dryrun/books/ranges.h"
#include "dryrun/books/status.h"

namespace vramgov::dryrun {

// Managed memory, which stays on the host. The driver evicts it to make room for any other
// allocation and does not pin it, so it is charged to nothing. Methods throw Failure.
class ManagedMemory {
 public:
  struct Block {
    std::size_t bytes;
    int ordinal;  // of the device that was current
  };

  Address allocate(int ordinal, std::size_t bytes) {
    require(bytes > 0);
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(start != MAP_FAILED, kOutOfMemory);
    return blocks_.emplace(reinterpret_cast<Address>(start), Block{bytes, ordinal}).first->first;
  }

  void free(Address start) {
    const auto at = blocks_.find(start);
    require(at != blocks_.end());
    munmap(pointer(start), at->second.bytes);
    blocks_.erase(at);
  }

  // Null if the range starts in no block. Throws if it runs past the end of one.
  const Block* find(Address start, std::size_t bytes = 1) const {
    const auto at = containing(blocks_, start);
    if (at == blocks_.end()) return nullptr;
    require(bytes <= at->first + at->second.bytes - start);
    return &at->second;
  }

  // Whole pages of zeros take no RAM.
  static void fill(Address start, std::byte value, std::size_t bytes) {
    const std::size_t page = getpagesize();
    const std::size_t head = std::min(bytes, -start % page);
    const std::size_t whole = value == std::byte{0} ? (bytes - head) / page * page : 0;
    std::fill_n(pointer(start), head, value);
    madvise(pointer(start + head), whole, MADV_DONTNEED);
    std::fill_n(pointer(start + head + whole), bytes - head - whole, value);
  }

 private:
  Ranges<Block> blocks_;
};

}  // namespace vramgov::dryrun
