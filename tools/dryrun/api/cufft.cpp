// cuFFT, as torch uses it: one kind of plan, with a work area that the caller allocates.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "dryrun/api/call.h"
#include "dryrun/api/guessed_sizes.h"

namespace vramgov::dryrun {
namespace {

constexpr int kCufftInvalidValue = 4;
// cuFFT's manual puts the work area at one to eight complex copies of the data. We give the most to
// the lengths that it is not tuned for.
constexpr std::size_t kMostWorkCopies = 8;

// By cudaDataType.
std::size_t complex_bytes(int execution_type) {
  constexpr int kComplexFloat = 4;
  constexpr int kComplexDouble = 5;
  if (execution_type == kComplexDouble) return 16;
  return execution_type == kComplexFloat ? 8 : 4;
}

bool has_only_small_factors(std::int64_t length) {
  for (const int factor : {2, 3, 5, 7}) {
    while (length % factor == 0) length /= factor;
  }
  return length == 1;
}

}  // namespace

VRAMGOV_EXPORT int cufftCreate(int* plan) {
  static constinit std::atomic<int> last_plan = 0;
  if (plan == nullptr) return kCufftInvalidValue;
  *plan = ++last_plan;
  return 0;
}

VRAMGOV_SUCCEEDS(cufftDestroy)
VRAMGOV_SUCCEEDS(cufftSetAutoAllocation)
VRAMGOV_SUCCEEDS(cufftSetStream)
VRAMGOV_SUCCEEDS(cufftSetWorkArea)
VRAMGOV_SUCCEEDS(cufftXtExec)

VRAMGOV_EXPORT int cufftXtMakePlanMany(int, int rank, const std::int64_t* lengths, void*,
                                       std::int64_t, std::int64_t, int, void*, std::int64_t,
                                       std::int64_t, int, std::int64_t batch_size,
                                       std::size_t* work_bytes, int execution_type) {
  if (rank < 1 || lengths == nullptr || batch_size < 1 || work_bytes == nullptr) {
    return kCufftInvalidValue;
  }
  auto elements = static_cast<std::size_t>(batch_size);
  std::size_t copies = 1;
  for (const std::int64_t length : std::span(lengths, static_cast<std::size_t>(rank))) {
    if (length < 1) return kCufftInvalidValue;
    elements *= static_cast<std::size_t>(length);
    if (!has_only_small_factors(length)) copies = kMostWorkCopies;
  }
  *work_bytes = copies * elements * complex_bytes(execution_type);
  note_guessed(GuessedSize::kFft);
  return 0;
}

}  // namespace vramgov::dryrun
