#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>

namespace vramgov::dryrun {

using Address = std::uintptr_t;

inline std::byte* pointer(Address address) { return reinterpret_cast<std::byte*>(address); }

// The bytes that were copied to the device. Only the pages used last are kept, so that the RAM
// this takes does not grow with the card or with time. Everything else reads as zero.
class ShadowMemory {
 public:
  static constexpr std::size_t kPageBytes = 4096;

  explicit ShadowMemory(std::size_t kept_bytes) : kept_pages_(kept_bytes / kPageBytes) {}

  void write(Address to, const std::byte* from, std::size_t bytes);
  void read(std::byte* to, Address from, std::size_t bytes);
  // Sets the range to zero, in a time that does not depend on its size.
  void clear(Address start, std::size_t bytes);

  std::size_t held_bytes() const { return pages_.size() * kPageBytes; }

 private:
  struct Page {
    Address start = 0;
    std::array<std::byte, kPageBytes> bytes{};
  };

  // Null if the page is not kept; otherwise it becomes the newest.
  Page* touch(Address start);

  std::size_t kept_pages_;
  std::list<Page> oldest_first_;
  std::map<Address, std::list<Page>::iterator> pages_;
};

}  // namespace vramgov::dryrun
