#pragma once

#include <cstddef>

#include "dryrun/books/ledger.h"
#include "dryrun/books/ranges.h"

namespace vramgov::dryrun {

// Host memory that CUDA knows of, charged to the card's host. Nothing is locked, so a page costs
// RAM only once it is touched. Methods throw Failure.
class PinnedMemory {
 public:
  explicit PinnedMemory(Ledger& ledger) : ledger_(ledger) {}

  void* allocate(std::size_t bytes);
  void free(void* start);
  void pin(Address start, std::size_t bytes);
  void unpin(Address start);

  // Throws if the range starts in a block and runs past its end.
  bool contains(Address start, std::size_t bytes = 1) const;
  // Whether it came from `allocate`. Its owner can free registered memory without telling us.
  bool owns(Address address) const;

 private:
  struct Block {
    std::size_t bytes;
    bool owned;
  };

  void charge(std::size_t bytes);

  Ledger& ledger_;
  Ranges<Block> blocks_;
};

}  // namespace vramgov::dryrun
