#include "dryrun/api/guessed_sizes.h"

#include <atomic>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

constinit std::atomic<unsigned> guessed_sizes = 0;

}  // namespace

void note_guessed(GuessedSize size) { guessed_sizes |= static_cast<unsigned>(size); }

VRAMGOV_EXPORT unsigned vramgov_dryrun_guessed_sizes() { return guessed_sizes; }

}  // namespace vramgov::dryrun
