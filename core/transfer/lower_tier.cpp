#include "transfer/lower_tier.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "base/rounding.h"
#include "platform/host_sensor.h"
#include "platform/huge_pages.h"
#include "platform/page_range.h"
#include "platform/spill_file.h"

namespace vramgov::transfer {

Bytes lower_room_bytes(bool on_gpu) {
  if (!on_gpu) return SpillFile::room_bytes();
  // torch rounds pinned buffers up to powers of two.
  const HostReading host = HostSensor().read();
  return std::max<Bytes>(host.available_bytes - host.keep_free_bytes, 0) * 2 / 3;
}

FileBuffers& FileBuffers::get() {
  static auto* const buffers = new FileBuffers;  // tensors outlive static objects
  return *buffers;
}

std::byte* FileBuffers::take(Bytes size_bytes) {
  // Once the kernel has written a page back, the next write to it is a fault. With small pages
  // those take ten times as long as the copy.
  size_bytes = std::max<Bytes>(size_bytes, 1);
  const bool is_huge = round_up(size_bytes, kHugePageBytes) <= size_bytes + size_bytes / 3;
  size_bytes = round_up(size_bytes, is_huge ? kHugePageBytes : page_bytes());
  const std::lock_guard lock(mutex_);
  std::byte* start = nullptr;
  if (const auto fit = unused_.lower_bound(size_bytes);
      fit != unused_.end() && fit->first <= size_bytes + size_bytes / 4) {
    size_bytes = fit->first;
    start = unused_.extract(fit).mapped();
    unused_bytes_ -= size_bytes;
  } else {
    const SpillFile file("", size_bytes);
    start = map_blank(size_bytes);
    if (start == nullptr || !file.map(start, size_bytes, 0, true)) {
      throw system_failure("Cannot map " + format_size(size_bytes) + " of the lower tier");
    }
    if (is_huge) prefer_huge_pages(start, size_bytes);
  }
  used_[start] = size_bytes;
  used_bytes_ += size_bytes;
  most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
  return start;
}

void FileBuffers::give(std::byte* start) noexcept {
  const std::lock_guard lock(mutex_);
  const Bytes size_bytes = used_.extract(start).mapped();
  used_bytes_ -= size_bytes;
  // Batches of ever new sizes must not fill the disk.
  if (used_bytes_ + unused_bytes_ + size_bytes > 2 * most_used_bytes_) {
    unmap(start, size_bytes);
    return;
  }
  unused_.emplace(size_bytes, start);
  unused_bytes_ += size_bytes;
}

bool FileBuffers::contains(const std::byte* address) {
  const std::lock_guard lock(mutex_);
  const auto next = used_.upper_bound(address);
  return next != used_.begin() && address < std::prev(next)->first + std::prev(next)->second;
}

void FileBuffers::release_unused() {
  const std::lock_guard lock(mutex_);
  for (const auto& [size_bytes, start] : unused_) unmap(start, size_bytes);
  unused_.clear();
  unused_bytes_ = 0;
  most_used_bytes_ = used_bytes_;
}

}  // namespace vramgov::transfer
