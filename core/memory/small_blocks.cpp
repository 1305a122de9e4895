#include "memory/small_blocks.h"

#include <cstring>
#include <new>

namespace vramgov {
namespace {

Bytes units_of(Bytes size_bytes) {
  return (size_bytes + SmallBlocks::kUnitBytes - 1) / SmallBlocks::kUnitBytes;
}

}  // namespace

void* SmallBlocks::allocate(Bytes size_bytes) noexcept {
  if (size_bytes <= 0 || size_bytes > kLargestBytes) return nullptr;
  const Bytes units = units_of(size_bytes);
  Size& size = sizes_[units];
  void* block = size.last_freed;
  if (block != nullptr) {
    std::memcpy(static_cast<void*>(&size.last_freed), block, sizeof block);
  } else {
    block = take_new(size, units * kUnitBytes);
    if (block == nullptr) return nullptr;
  }
  size_of(block) = static_cast<std::uint16_t>(size_bytes);
  total_bytes_ += size_bytes;
  return block;
}

void SmallBlocks::deallocate(void* block) noexcept {
  const Bytes size_bytes = size_of(block);
  Size& size = sizes_[units_of(size_bytes)];
  std::memcpy(block, static_cast<const void*>(&size.last_freed), sizeof block);
  size.last_freed = block;
  total_bytes_ -= size_bytes;
}

void* SmallBlocks::take_new(Size& size, Bytes block_bytes) noexcept {
  if (size.next_bytes == size.end_bytes) {
    const Bytes slab_bytes = kLargestBytes / block_bytes * block_bytes;
    if (used_bytes_ + slab_bytes > kRegionBytes) return nullptr;
    if (!region_) region_.reset(new (std::nothrow) Region);  // whose pages stay untouched
    if (!region_) return nullptr;
    size.next_bytes = used_bytes_;
    size.end_bytes = used_bytes_ += slab_bytes;
  }
  void* block = &region_->bytes[size.next_bytes];
  size.next_bytes += block_bytes;
  return block;
}

std::uint16_t& SmallBlocks::size_of(const void* block) noexcept {
  return region_
      ->sizes_bytes[(static_cast<const std::byte*>(block) - region_->bytes.data()) / kUnitBytes];
}

}  // namespace vramgov
