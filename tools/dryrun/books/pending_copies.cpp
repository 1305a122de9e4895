#include "dryrun/books/pending_copies.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <string_view>
#include <utility>

namespace vramgov::dryrun {
namespace {

std::size_t checksum(Address start, std::size_t bytes) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(start), std::min(bytes, PendingCopies::kWatchedBytes)});
}

struct Overlap {
  Overlap(Address first, std::size_t first_bytes, Address second, std::size_t second_bytes)
      : start(std::max(first, second)),
        bytes(std::max(start, std::min(first + first_bytes, second + second_bytes)) - start) {}

  Address start;
  std::size_t bytes;
};

// Whole pages of zeros are given back, since offloaded tensors may be larger than the host.
void release_zero_pages(Address start, std::size_t bytes) {
  const std::size_t page = getpagesize();
  const Address first = (start + page - 1) / page * page;
  const Address end = (start + bytes) / page * page;
  if (first < end && *pointer(first) == std::byte{0} &&
      std::memcmp(pointer(first), pointer(first + 1), end - first - 1) == 0) {
    madvise(pointer(first), end - first, MADV_DONTNEED);
  }
}

}  // namespace

// Our own writes must not pass for the host's, nor wipe the poison of another copy.
template <class Write>
void PendingCopies::write_host(Address start, std::size_t bytes, const Write& write) {
  auto others = by_address_.overlapping(start, bytes);
  std::erase_if(others, [&](std::uint64_t number) { return !is_mapped(copies_.at(number)); });
  for (const std::uint64_t number : others) check_unchanged(copies_.at(number));
  write();
  for (const std::uint64_t number : others) {
    const Copy& other = copies_.at(number);
    const Overlap poisoned(start, bytes, other.start, other.poisoned_bytes);
    std::fill_n(pointer(poisoned.start), poisoned.bytes, kPoison);
  }
  for (const std::uint64_t number : others) {
    Copy& other = copies_.at(number);
    other.checksum = checksum(other.start, other.bytes);
  }
}

void PendingCopies::add_write(Timestamp time, const VectorClock& before, Address start,
                              std::size_t bytes, std::vector<std::byte> payload) {
  const std::size_t poisoned_bytes = payload.size();
  write_host(start, poisoned_bytes, [&] { std::fill_n(pointer(start), poisoned_bytes, kPoison); });
  add({time, start, bytes, poisoned_bytes, std::move(payload)}, before);
}

void PendingCopies::add_read(Timestamp time, const VectorClock& before, Address start,
                             std::size_t bytes) {
  add({time, start, bytes, 0, {}}, before);
}

std::vector<std::byte> PendingCopies::read(const VectorClock& before, Address start,
                                           std::size_t bytes) const {
  std::vector<std::byte> values(pointer(start), pointer(start + bytes));
  for (const std::uint64_t number : by_address_.overlapping(start, bytes)) {
    const Copy& copy = copies_.at(number);
    const Overlap part(start, bytes, copy.start, copy.payload.size());
    if (part.bytes == 0) continue;
    std::byte* to = &values[part.start - start];
    if (before.covers(copy.time)) {
      std::copy_n(&copy.payload[part.start - copy.start], part.bytes, to);
    } else {
      std::fill_n(to, part.bytes, kPoison);
    }
  }
  return values;
}

void PendingCopies::complete(const VectorClock& awaited) {
  std::vector<std::uint64_t> numbers;
  for (const auto& [stream, last] : awaited.entries()) {
    const auto end = by_stream_.upper_bound({stream, last});
    for (auto at = by_stream_.lower_bound({stream, 0}); at != end; ++at) {
      numbers.push_back(at->number);
    }
  }
  std::ranges::sort(numbers);
  for (const std::uint64_t number : numbers) complete(number);
}

void PendingCopies::complete_all() {
  while (!copies_.empty()) complete(copies_.begin()->first);
}

bool PendingCopies::check_host_access(Address start, std::size_t bytes, bool writes) {
  for (const std::uint64_t number : by_address_.overlapping(start, bytes)) {
    Copy& copy = copies_.at(number);
    if (!writes && !copy.writes()) continue;
    report(writes ? "the host writes" : "the host reads", copy);
    // The write itself is not to be counted again.
    if (writes) copy.raced = true;
    return true;
  }
  return false;
}

void PendingCopies::deliver(Address start, std::span<const std::byte> values) {
  std::map<Address, Address> pending;  // from start to end
  for (const std::uint64_t number : by_address_.overlapping(start, values.size())) {
    Copy& copy = copies_.at(number);
    if (!copy.writes()) continue;
    const Overlap part(start, values.size(), copy.start, copy.bytes);
    const Address end = part.start + part.bytes;
    if (const Address payload_end = copy.start + copy.payload.size(); payload_end < end) {
      copy.payload.insert(copy.payload.end(), pointer(payload_end), pointer(end));
      payload_bytes_ += end - payload_end;
    }
    std::copy_n(&values[part.start - start], part.bytes, &copy.payload[part.start - copy.start]);
    pending[part.start] = std::max(pending[part.start], end);
  }
  pending[start + values.size()] = start + values.size();
  Address reached = start;
  for (const auto& [first, end] : pending) {
    if (const std::size_t bytes = std::max(first, reached) - reached; bytes > 0) {
      write_host(reached, bytes,
                 [&] { std::memmove(pointer(reached), &values[reached - start], bytes); });
    }
    reached = std::max(reached, end);
  }
}

std::int64_t PendingCopies::races() {
  for (auto& [number, copy] : copies_) check_unchanged(copy);
  return races_;
}

void PendingCopies::add(Copy copy, const VectorClock& before) {
  bool unordered = false;
  for (const std::uint64_t number : by_address_.overlapping(copy.start, copy.bytes)) {
    Copy& other = copies_.at(number);
    if (!before.covers(other.time)) {
      if ((copy.writes() || other.writes()) && !std::exchange(unordered, true)) {
        report(copy.writes() ? "another stream writes" : "another stream reads", other);
      }
    } else if (other.start == copy.start && other.bytes == copy.bytes &&
               other.writes() == copy.writes()) {
      // The later copy stands for both, so that repeats do not pile up.
      check_unchanged(other);
      remove(number);
    }
  }
  const std::uint64_t number = copy.time.number;
  copy.checksum = checksum(copy.start, copy.bytes);
  by_stream_.insert(copy.time);
  by_address_.insert(copy.start, copy.bytes, number);
  payload_bytes_ += copy.payload.size();
  copies_.emplace(number, std::move(copy));
  while (payload_bytes_ > kMaxPayloadBytes ||
         copies_.begin()->first + VectorClock::kQueueLength <= number) {
    complete(copies_.begin()->first);
  }
}

PendingCopies::Copy PendingCopies::remove(std::uint64_t number) {
  Copy copy = std::move(copies_.extract(number).mapped());
  by_stream_.erase(copy.time);
  by_address_.erase(copy.start, copy.bytes, number);
  payload_bytes_ -= copy.payload.size();
  return copy;
}

void PendingCopies::complete(std::uint64_t number) {
  Copy copy = remove(number);
  const bool owned = pinned_.owns(copy.start);
  // Registered memory that has lost its poison may have been freed and given to someone else.
  if ((!check_unchanged(copy) && !owned) || !copy.writes()) return;
  write_host(copy.start, copy.payload.size(), [&] {
    std::ranges::copy(copy.payload, pointer(copy.start));
    if (owned) release_zero_pages(copy.start, copy.payload.size());
  });
}

bool PendingCopies::is_mapped(const Copy& copy) const {
  if (pinned_.owns(copy.start)) return true;
  const std::size_t offset = copy.start % getpagesize();
  return msync(pointer(copy.start - offset), offset + copy.bytes, MS_ASYNC) == 0;
}

bool PendingCopies::check_unchanged(Copy& copy) {
  const bool mapped = is_mapped(copy);
  if (mapped && checksum(copy.start, copy.bytes) == copy.checksum) return true;
  if (!std::exchange(copy.raced, true)) {
    report(mapped ? "the host changed" : "the host freed", copy);
  }
  return false;
}

void PendingCopies::report(const char* what, const Copy& copy) {
  ++races_;
  std::fprintf(stderr,
               "vramgov: race on the dry-run GPU: %s pinned memory at %p before a wait covers the "
               "copy of %zu bytes %s it. Wait for that copy's stream or event first.\n",
               what, static_cast<void*>(pointer(copy.start)), copy.bytes,
               copy.writes() ? "to" : "from");
}

}  // namespace vramgov::dryrun
