#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/hash.h"

namespace vramgov::state {

inline std::uint64_t address(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// An open-addressing map from addresses or hashes to small numbers. The key 0 marks a free slot.
class FlatMap {
 public:
  static constexpr std::int32_t kAbsent = -1;

  explicit FlatMap(std::size_t expected = 0) {
    while ((std::size_t{1} << bits_) < 2 * expected) {
      ++bits_;
    }
    slots_.resize(std::size_t{1} << bits_);
  }

  [[nodiscard]] std::int32_t find(std::uint64_t key) const { return slots_[index_of(key)].value; }

  void set(std::uint64_t key, std::int32_t value) {
    Slot& slot = slots_[index_of(key)];
    size_ += slot.key == 0 ? 1 : 0;
    slot = {key, value};
    if (2 * size_ > slots_.size()) {
      grow();
    }
  }

 private:
  struct Slot {
    std::uint64_t key = 0;
    std::int32_t value = kAbsent;
  };

  [[nodiscard]] std::size_t index_of(std::uint64_t key) const {
    std::size_t index = (key * 0x9e3779b97f4a7c15ULL) >> (64U - bits_);
    while (slots_[index].key != key && slots_[index].key != 0) {
      index = (index + 1) & (slots_.size() - 1);
    }
    return index;
  }

  void grow() {
    const auto old = std::exchange(slots_, std::vector<Slot>(std::size_t{1} << ++bits_));
    for (const Slot& slot : old) {
      if (slot.key != 0) {
        slots_[index_of(slot.key)] = slot;
      }
    }
  }

  unsigned bits_ = 6;
  std::size_t size_ = 0;
  std::vector<Slot> slots_;
};

}  // namespace vramgov::state
