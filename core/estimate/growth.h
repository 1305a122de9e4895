// Carries what the rounds of a shortened loop leave in memory forward to its true length.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "estimate/trace.h"

namespace vramgov::estimate {

// Its places are marks of a recording, or positions in a trace's events.
struct ShortenedLoop {
  std::array<std::size_t, 4> bounds{};  // of three rounds with batches of one size
  std::size_t until = 0;                // the end of the code that may join what the loop has kept
  std::int64_t rounds_run = 0;
  std::optional<std::int64_t> rounds_left;  // nothing if its length is unknown
  std::int64_t samples_run = 0;
};

// Enlarges the blocks that depend on the loop's length, and returns what a round adds:
//
// - those that each round keeps, as in a list of logits;
// - those that each round makes anew and larger, as by `cat`;
// - those that are made of either after the loop.
Bytes carry_forward(Trace& trace, const ShortenedLoop& loop);

}  // namespace vramgov::estimate
