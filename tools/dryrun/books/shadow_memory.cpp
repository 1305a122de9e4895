#include "dryrun/books/shadow_memory.h"

#include <algorithm>
#include <cstring>

namespace vramgov::dryrun {

void ShadowMemory::write(Address to, const std::byte* from, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t offset = (to + done) % kPageBytes;
    const std::size_t part = std::min(bytes - done, kPageBytes - offset);
    const Address start = to + done - offset;
    Page* page = touch(start);
    if (page == nullptr) {
      if (pages_.size() >= kept_pages_) clear(oldest_first_.front().start, kPageBytes);
      pages_[start] = oldest_first_.insert(oldest_first_.end(), Page{.start = start});
      page = &oldest_first_.back();
    }
    std::copy_n(from + done, part, page->bytes.data() + offset);
    done += part;
  }
}

void ShadowMemory::read(std::byte* to, Address from, std::size_t bytes) {
  static constexpr std::array<std::byte, kPageBytes> kZeros{};
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t offset = (from + done) % kPageBytes;
    const std::size_t part = std::min(bytes - done, kPageBytes - offset);
    if (const Page* page = touch(from + done - offset)) {
      std::copy_n(page->bytes.data() + offset, part, to + done);
    } else if (std::memcmp(to + done, kZeros.data(), part) != 0) {
      // A page that is only read takes no RAM, and offloaded tensors may be larger than the host.
      std::fill_n(to + done, part, std::byte{0});
    }
    done += part;
  }
}

void ShadowMemory::clear(Address start, std::size_t bytes) {
  const Address end = start + bytes;
  auto at = pages_.lower_bound(start - start % kPageBytes);
  while (at != pages_.end() && at->first < end) {
    const std::size_t first = std::max(start, at->first) - at->first;
    const std::size_t last = std::min<std::size_t>(end - at->first, kPageBytes);
    if (last - first == kPageBytes) {
      oldest_first_.erase(at->second);
      at = pages_.erase(at);
    } else {
      std::fill_n(at->second->bytes.data() + first, last - first, std::byte{0});
      ++at;
    }
  }
}

ShadowMemory::Page* ShadowMemory::touch(Address start) {
  const auto at = pages_.find(start);
  if (at == pages_.end()) return nullptr;
  oldest_first_.splice(oldest_first_.end(), oldest_first_, at->second);
  return &*at->second;
}

}  // namespace vramgov::dryrun
