// getdents for real folders in which the program has changed something.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "sandbox/files/resolver.h"

namespace vramgov::sandbox {

class Listings {
 public:
  enum class Format { old, current };  // of getdents and getdents64

  struct Batch {
    std::string records;
    std::int64_t position;
  };

  // Nothing if the listing began before the first change. The kernel then finishes it.
  std::optional<Batch> read(const Tree& tree, const Place& folder, std::int64_t position,
                            std::size_t room, Format format);

 private:
  // A name keeps its slot for good, so a position stays valid while others list and delete.
  struct Listing {
    std::vector<std::optional<Entry>> slots;
    std::unordered_map<std::string, std::size_t> slot_of;

    void put(const Entry& entry);
  };

  std::unordered_map<const Node*, Listing> listings_;
};

}  // namespace vramgov::sandbox
