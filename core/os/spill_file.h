// Disk space behind memory.
#pragma once

#include <cstddef>
#include <string>

#include "base/units.h"
#include "os/descriptor.h"

namespace vramgov {

// A file without a name, so it goes with the process however that ends. Its space is claimed at
// once, since a mapped file on a full disk kills whoever writes to it.
class SpillFile {
 public:
  // `folder`, or if that is empty the first of the usual ones that will do. Throws InvalidInput,
  // with the numbers, unless it is on a disk that has the room.
  static std::string choose_folder(const std::string& folder, Bytes size_bytes);

  // The most that `folder`, or if that is empty one of the usual ones, can take.
  static Bytes room_bytes(const std::string& folder);

  // Throws Error.
  SpillFile(const std::string& folder, Bytes size_bytes);

  // Puts a part of the file at `start`, in place of what was there. A private mapping never writes
  // to the file. Everything is a multiple of the page size.
  bool map(std::byte* start, Bytes size_bytes, Bytes offset_bytes, bool shared) const noexcept;
  bool write(const std::byte* from, Bytes size_bytes, Bytes offset_bytes) const noexcept;

 private:
  Descriptor file_;
};

Bytes page_bytes();

// Blank pages that take RAM once they are written; null if they are refused.
std::byte* map_blank(Bytes size_bytes) noexcept;
void unmap(std::byte* start, Bytes size_bytes) noexcept;
// Any access to the range ends the process from now on.
void forbid(std::byte* start, Bytes size_bytes) noexcept;

}  // namespace vramgov
