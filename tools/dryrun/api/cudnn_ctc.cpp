// cuDNN's CTC loss.
#include <algorithm>
#include <cstddef>

#include "dryrun/api/cudnn.h"
#include "dryrun/api/guessed_sizes.h"

namespace vramgov::dryrun {
namespace {

// torch gives cuDNN no longer ones.
constexpr int kLongestLabels = 255;

// The forward and backward variables, for each frame and each place in the labels with blanks
// between them, and a softmax of the input.
std::size_t ctc_workspace_bytes(const void* descriptor, const int* label_lengths) {
  note_guessed(GuessedSize::kCtc);
  const auto& input = described<TensorDescriptor>(descriptor);
  require(input.sizes.size() >= 3 && input.sizes[1] > 0);
  const int frames = input.sizes[0];
  const int batch_size = input.sizes[1];
  const int labels = label_lengths != nullptr
                         ? *std::max_element(label_lengths, label_lengths + batch_size)
                         : std::min(frames, kLongestLabels);
  const int per_frame = 2 * (2 * labels + 1) + input.sizes[2];
  return cudnn_element_bytes(input.data_type) * static_cast<std::size_t>(frames) *
         static_cast<std::size_t>(batch_size) * static_cast<std::size_t>(per_frame);
}

}  // namespace

VRAMGOV_CREATES(cudnnCreateCTCLossDescriptor)
VRAMGOV_SUCCEEDS(cudnnSetCTCLossDescriptorEx)
VRAMGOV_SUCCEEDS(cudnnSetCTCLossDescriptor_v8)
VRAMGOV_SUCCEEDS(cudnnSetCTCLossDescriptor_v9)
VRAMGOV_SUCCEEDS(cudnnDestroyCTCLossDescriptor)
VRAMGOV_SUCCEEDS(cudnnCTCLoss)
VRAMGOV_SUCCEEDS(cudnnCTCLoss_v8)

VRAMGOV_EXPORT int cudnnGetCTCLossWorkspaceSize(void*, const void* input, void*, void*,
                                                const int* label_lengths, void*, int, void*,
                                                std::size_t* bytes) {
  return cudnn_call([&] { put(bytes, ctc_workspace_bytes(input, label_lengths)); });
}

// The lengths are on the device.
VRAMGOV_EXPORT int cudnnGetCTCLossWorkspaceSize_v8(void*, int, void*, const void* input, void*,
                                                   std::size_t* bytes) {
  return cudnn_call([&] { put(bytes, ctc_workspace_bytes(input, nullptr)); });
}

}  // namespace vramgov::dryrun
