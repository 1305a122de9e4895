// The blocks of small CPU tensors, for which `posix_memalign` and a ledger of ranges would take as
// long as a tenth of the operator.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/units.h"
#include "os/address.h"

namespace vramgov {

// A fixed region, handed in slabs to one size each. Freed blocks stay with their size, so the
// region bounds what can lie idle. Not thread-safe.
class SmallBlocks {
 public:
  static constexpr Bytes kUnitBytes = 64;  // and the alignment
  static constexpr Bytes kLargestBytes = 16 * kKiB;
  static constexpr Bytes kRegionBytes = 16 * kMiB;

  // Null if the block is too large or the region is used up.
  void* allocate(Bytes size_bytes) noexcept;
  void deallocate(void* block) noexcept;

  bool contains(Address address) const noexcept {
    return region_ && address - reinterpret_cast<Address>(region_->bytes.data()) < kRegionBytes;
  }
  // As they were asked for.
  Bytes total_bytes() const noexcept { return total_bytes_; }

 private:
  struct Region {
    alignas(kUnitBytes) std::array<std::byte, kRegionBytes> bytes;
    std::array<std::uint16_t, kRegionBytes / kUnitBytes> sizes_bytes;  // by a block's first unit
  };
  struct Size {
    void* last_freed = nullptr;  // each holds the address of the one freed before it
    Bytes next_bytes = 0;        // in the newest slab
    Bytes end_bytes = 0;
  };

  void* take_new(Size& size, Bytes block_bytes) noexcept;
  std::uint16_t& size_of(const void* block) noexcept;

  std::unique_ptr<Region> region_;
  std::array<Size, kLargestBytes / kUnitBytes + 1> sizes_{};  // by units
  Bytes used_bytes_ = 0;
  Bytes total_bytes_ = 0;
};

}  // namespace vramgov
