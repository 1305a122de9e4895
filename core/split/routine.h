// Decides when a piece need not be watched from Python: when pieces of its shape have been making
// exactly the same calls. A wrong guess costs a forward pass, so each one makes it slower to guess.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

namespace vramgov {

class Routine {
 public:
  bool is_expected(std::int64_t shape) const;

  // After a piece that was watched, and admitted with this signature.
  void watched(std::int64_t shape, std::uint64_t calls, std::int64_t signature);

  // After a piece that was not. Without a result it must run again, and will not be expected.
  std::optional<std::int64_t> recall(std::int64_t shape, std::uint64_t calls);

 private:
  std::unordered_map<std::uint64_t, std::int64_t> signatures_;  // by the hash of the calls
  std::unordered_map<std::int64_t, std::int64_t> repeats_;      // in a row, by shape
  std::int64_t repeats_needed_ = 1;
};

}  // namespace vramgov
