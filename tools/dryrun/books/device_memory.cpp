#include "dryrun/books/device_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "dryrun/books/status.h"

namespace vramgov::dryrun {
namespace {

constexpr std::size_t kGranule = DeviceMemory::kGranularityBytes;

std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace

struct DeviceMemory::Charge {
  Charge(Ledger& to, int device_index, std::size_t size_bytes, bool may_share = false)
      : ledger(to), index(device_index), bytes(size_bytes), shareable(may_share) {
    require(bytes < kUnlimited && ledger.take(index, bytes), kOutOfMemory);
  }
  Charge(Ledger& to, const Ledger::Share& joined)
      : ledger(to), index(joined.index), bytes(joined.bytes), shareable(false), share(joined) {}
  ~Charge() {
    if (share) {
      ledger.leave(*share);
    } else {
      ledger.give(index, bytes);
    }
  }
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

  Ledger& ledger;
  int index;
  std::size_t bytes;
  bool shareable;
  std::optional<Ledger::Share> share;
};

auto DeviceMemory::whole_mappings(Address start, std::size_t bytes) {
  require(bytes > 0 && mappings_.contains(start) && backed(start, bytes));
  require(!containing(reservations_, start)->second.from_allocate);
  const auto last = containing(mappings_, start + bytes - 1);
  require(last->first + last->second.bytes == start + bytes);
  return std::pair(mappings_.find(start), std::next(last));
}

DeviceMemory::~DeviceMemory() {
  for (const auto& [start, reservation] : reservations_) munmap(pointer(start), reservation.bytes);
}

Address DeviceMemory::allocate(int index, std::size_t bytes) {
  require(bytes > 0);
  auto charge = std::make_shared<Charge>(ledger_, index, bytes);
  const Address start = take_addresses(round_up(bytes, kGranule), kGranule, true);
  mappings_[start] = {bytes, std::move(charge), Access::kReadWrite, Devices().set(index)};
  return start;
}

void DeviceMemory::free(Address start) {
  const auto at = reservations_.find(start);
  require(at != reservations_.end() && at->second.from_allocate);
  mappings_.erase(start);
  shadow_.clear(start, at->second.bytes);
  munmap(pointer(start), at->second.bytes);
  reservations_.erase(at);
}

void DeviceMemory::free_all(int index) {
  for (auto at = reservations_.begin(); at != reservations_.end();) {
    const auto [start, reservation] = *at++;
    if (reservation.from_allocate && mappings_.at(start).charge->index == index) free(start);
  }
}

Address DeviceMemory::reserve(std::size_t bytes, std::size_t alignment) {
  require(bytes > 0 && bytes % kGranule == 0 && (alignment == 0 || std::has_single_bit(alignment)));
  return take_addresses(bytes, std::max(alignment, kGranule), false);
}

void DeviceMemory::unreserve(Address start, std::size_t bytes) {
  const auto at = reservations_.find(start);
  require(at != reservations_.end() && at->second.bytes == bytes);
  require(!overlaps(mappings_, start, bytes));
  munmap(pointer(start), bytes);
  reservations_.erase(at);
}

DeviceMemory::Handle DeviceMemory::create(int index, std::size_t bytes, bool shareable) {
  require(bytes > 0 && bytes % kGranule == 0);
  handles_.emplace(last_handle_ + 1, std::make_shared<Charge>(ledger_, index, bytes, shareable));
  return ++last_handle_;
}

void DeviceMemory::release(Handle handle) { require(handles_.erase(handle) == 1); }

void DeviceMemory::map(Address start, std::size_t bytes, Handle handle) {
  const auto charge = handles_.find(handle);
  require(charge != handles_.end() && bytes > 0 && bytes <= charge->second->bytes);
  require(start % kGranule == 0 && bytes % kGranule == 0);
  const auto around = containing(reservations_, start);
  require(around != reservations_.end() && !around->second.from_allocate);
  require(bytes <= around->first + around->second.bytes - start);
  require(!overlaps(mappings_, start, bytes));
  mappings_[start] = {bytes, charge->second, Access::kNone, {}};
}

void DeviceMemory::unmap(Address start, std::size_t bytes) {
  const auto [first, end] = whole_mappings(start, bytes);
  mappings_.erase(first, end);
  shadow_.clear(start, bytes);
}

void DeviceMemory::set_access(Address start, std::size_t bytes, int index, Access access) {
  for (auto [at, end] = whole_mappings(start, bytes); at != end; ++at) {
    Mapping& mapping = at->second;
    mapping.accessors.set(index, access != Access::kNone);
    if (access != Access::kNone || mapping.accessors.none()) mapping.access = access;
  }
}

int DeviceMemory::export_descriptor(Handle handle) {
  const auto at = handles_.find(handle);
  require(at != handles_.end() && at->second->shareable);
  Charge& charge = *at->second;
  if (!charge.share) charge.share = ledger_.share(charge.index, charge.bytes);
  return ledger_.descriptor_of(*charge.share);
}

DeviceMemory::Handle DeviceMemory::import_descriptor(int descriptor) {
  handles_.emplace(last_handle_ + 1, std::make_shared<Charge>(ledger_, ledger_.join(descriptor)));
  return ++last_handle_;
}

std::optional<DeviceMemory::Extent> DeviceMemory::find(Address address) const {
  const auto at = containing(mappings_, address);
  if (at == mappings_.end()) return std::nullopt;
  const Mapping& mapping = at->second;
  return Extent{at->first, mapping.bytes, mapping.charge->index, mapping.accessors,
                !containing(reservations_, address)->second.from_allocate};
}

bool DeviceMemory::backed(Address start, std::size_t bytes, Access access) const {
  Address reached = start;
  for (auto at = containing(mappings_, start); reached - start < bytes; ++at) {
    if (at == mappings_.end() || at->first > reached || at->second.access < access) return false;
    reached = at->first + at->second.bytes;
  }
  return true;
}

bool DeviceMemory::is_stale_number(Address start, std::size_t bytes) const {
  return bytes <= sizeof(double) &&
         std::ranges::none_of(written_since_kernel_, [&](const auto& range) {
           return range.first <= start && start < range.first + range.second;
         });
}

void DeviceMemory::copy(Address to, Address from, std::size_t bytes) {
  if (bytes == 0) return;
  const bool to_device = on_device(to, bytes, Access::kReadWrite);
  const bool from_device = on_device(from, bytes, Access::kRead);
  if (from_device && is_stale_number(from, bytes)) shadow_.clear(from, bytes);
  if (to_device) written_since_kernel_[to] = std::max(written_since_kernel_[to], bytes);
  if (!to_device && !from_device) {
    std::memmove(pointer(to), pointer(from), bytes);
  } else if (bytes > kLongestCopyBytes) {
    if (to_device) shadow_.clear(to, bytes);
  } else if (!from_device) {
    shadow_.write(to, pointer(from), bytes);
  } else if (!to_device) {
    shadow_.read(pointer(to), from, bytes);
  } else {
    std::vector<std::byte> staged(bytes);
    shadow_.read(staged.data(), from, bytes);
    shadow_.write(to, staged.data(), bytes);
  }
}

void DeviceMemory::fill(Address start, std::byte value, std::size_t bytes) {
  require(backed(start, bytes, Access::kReadWrite));
  written_since_kernel_[start] = std::max(written_since_kernel_[start], bytes);
  if (value == std::byte{0} || bytes > kLongestCopyBytes) {
    shadow_.clear(start, bytes);
  } else {
    shadow_.write(start, std::vector(bytes, value).data(), bytes);
  }
}

Address DeviceMemory::take_addresses(std::size_t bytes, std::size_t alignment, bool from_allocate) {
  require(bytes < kUnlimited && alignment < kUnlimited, kOutOfMemory);
  // Older versions of torch choose among equal blocks by address. So that they choose alike in
  // every run, each range is asked for below the last, in a part that Linux leaves empty.
  constexpr Address kTop = Address{80} << 40;
  constexpr Address kBottom = Address{20} << 40;
  if (last_asked_ < kBottom + bytes + alignment) last_asked_ = kTop;
  last_asked_ -= std::min(bytes + alignment, kTop);
  void* mapped = mmap(pointer(last_asked_), bytes + alignment, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, kOutOfMemory);
  const auto raw = reinterpret_cast<Address>(mapped);
  const Address start = round_up(raw, alignment);
  if (start > raw) munmap(mapped, start - raw);
  munmap(pointer(start + bytes), raw + alignment - start);
  reservations_[start] = {bytes, from_allocate};
  return start;
}

bool DeviceMemory::on_device(Address start, std::size_t bytes, Access access) const {
  require(start != 0);
  if (containing(reservations_, start) == reservations_.end()) return false;
  require(backed(start, bytes, access));
  return true;
}

}  // namespace vramgov::dryrun
