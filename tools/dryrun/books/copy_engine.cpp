#include "dryrun/books/copy_engine.h"

#include <utility>
#include <vector>

#include "dryrun/books/status.h"

namespace vramgov::dryrun {
namespace {

using Access = DeviceMemory::Access;

// A shorter copy from pageable memory travels with its command, and the host goes on.
constexpr std::size_t kInlineCopyBytes = 64 * kKiB;

Address address(std::vector<std::byte>& bytes) { return reinterpret_cast<Address>(bytes.data()); }

std::size_t payload_bytes(std::size_t bytes) {
  return bytes <= DeviceMemory::kLongestCopyBytes ? bytes : PendingCopies::kWatchedBytes;
}

}  // namespace

void CopyEngine::copy_async(StreamId stream, Address to, Address from, std::size_t bytes) {
  const auto target = memory_.find(to);
  const auto source = memory_.find(from);
  if (bytes > 0 && target && source && (target->is_virtual || source->is_virtual)) {
    require((target->accessors & source->accessors).any());
  }
  enqueue_copy(stream, to, from, bytes);
}

void CopyEngine::copy_peer_async(StreamId stream, Address to, int to_index, Address from,
                                 int from_index, std::size_t bytes) {
  for (const auto& [start, index] : {std::pair(to, to_index), std::pair(from, from_index)}) {
    const auto extent = memory_.find(start);
    require(!extent || !extent->is_virtual || extent->accessors[index]);
  }
  enqueue_copy(stream, to, from, bytes);
}

void CopyEngine::enqueue_copy(StreamId stream, Address to, Address from, std::size_t bytes) {
  if (bytes == 0) return;
  const bool to_device = memory_.on_device(to, bytes, Access::kReadWrite);
  const bool from_device = memory_.on_device(from, bytes, Access::kRead);
  const bool to_pinned = pinned_.contains(to, bytes);
  const bool from_pinned = pinned_.contains(from, bytes);
  for (const Address start : {to, from}) managed_.find(start, bytes);
  const VectorClock& before = streams_.enqueue(stream).copies;
  charge(stream, to, from, bytes);
  if (from_device && to_pinned) {
    std::vector<std::byte> payload(payload_bytes(bytes));
    memory_.copy(address(payload), from, payload.size());
    pending_.add_write(streams_.stamp(stream), before, to, bytes, std::move(payload));
  } else if (to_device && from_pinned) {
    if (bytes <= DeviceMemory::kLongestCopyBytes) {
      auto values = pending_.read(before, from, bytes);
      memory_.copy(to, address(values), bytes);
    } else {
      memory_.copy(to, from, bytes);
    }
    pending_.add_read(streams_.stamp(stream), before, from, bytes);
  } else {
    // A copy to pageable memory, or within the host, is complete on return.
    if (!to_device) wait_for_stream(stream);
    memory_.copy(to, from, bytes);
  }
}

void CopyEngine::copy(StreamId stream, Address to, Address from, std::size_t bytes) {
  copy_async(stream, to, from, bytes);
  if (!memory_.find(to) || !memory_.find(from)) wait_for_stream(stream);
}

void CopyEngine::copy_now(StreamId stream, Address to, Address from, std::size_t bytes) {
  std::vector<std::byte> values(bytes);
  memory_.copy(address(values), from, bytes);
  charge(stream, to, from, bytes);
  pending_.deliver(to, values);
}

void CopyEngine::fill_async(StreamId stream, Address start, std::byte value, std::size_t bytes) {
  const VectorClock& before = streams_.enqueue(stream).copies;
  clock_.launch(stream, {.device_bytes = static_cast<double>(bytes)});
  if (managed_.find(start, bytes) != nullptr) {
    const bool is_long = bytes > DeviceMemory::kLongestCopyBytes;
    ManagedMemory::fill(start, is_long ? std::byte{0} : value, bytes);
  } else if (!pinned_.contains(start, bytes)) {
    memory_.fill(start, value, bytes);
  } else if (bytes > 0) {
    pending_.add_write(streams_.stamp(stream), before, start, bytes,
                       std::vector(payload_bytes(bytes), value));
  }
}

void CopyEngine::fill(StreamId stream, Address start, std::byte value, std::size_t bytes) {
  fill_async(stream, start, value, bytes);
  if (pinned_.contains(start)) wait_for_stream(stream);
}

void CopyEngine::wait_for_device(int ordinal) {
  Progress progress = streams_.device_progress(ordinal);
  clock_.wait_until(complete(progress));
}

// Copies that have been awaited order nothing any more, and an empty list costs least.
double CopyEngine::complete(Progress& progress) {
  pending_.complete(std::exchange(progress.copies, {}));
  return progress.seconds;
}

void CopyEngine::charge(StreamId stream, Address to, Address from, std::size_t bytes) {
  const auto card_of = [&](Address start) {
    const auto extent = memory_.find(start);
    return extent ? extent->index : DeviceMemory::kOnHost;
  };
  const int target = card_of(to), source = card_of(from);
  const auto size = static_cast<double>(bytes);
  if ((target == DeviceMemory::kOnHost) == (source == DeviceMemory::kOnHost)) {
    clock_.launch(stream, {.device_bytes = 2 * size});
  } else if (target == DeviceMemory::kOnHost) {
    clock_.transfer(stream, Direction::kToHost, size);
  } else {
    const double end = clock_.transfer(stream, Direction::kToDevice, size);
    const bool is_pageable =
        !pinned_.contains(from) && !memory_.find(from) && managed_.find(from) == nullptr;
    if (is_pageable && bytes > kInlineCopyBytes) clock_.wait_until(end);
  }
}

}  // namespace vramgov::dryrun
