// Which libraries have worked in memory whose size only a real card could give.
#pragma once

#include <cstdint>

namespace vramgov::dryrun {

// vramgov_dryrun_guessed_sizes returns these bits.
enum class GuessedSize : std::uint8_t { kRnn = 1, kCtc = 2, kFft = 4 };

void note_guessed(GuessedSize size);

}  // namespace vramgov::dryrun
