// cuDNN: graphs (convolutions and attention) and batch normalisation, all without workspaces.
#include <cstdint>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

// cudnnBackendAttributeType_t
constexpr int kInt64 = 3;
constexpr int kNumericalNote = 11;
constexpr int kBehaviourNote = 19;
constexpr int kInt32 = 23;

int put_no_bytes(std::size_t* bytes) {
  return locked([&](Process&) { put(bytes, 0); });
}

}  // namespace

VRAMGOV_CREATES(cudnnCreate)
VRAMGOV_SUCCEEDS(cudnnDestroy)
VRAMGOV_SUCCEEDS(cudnnSetStream)
VRAMGOV_CREATES(cudnnCreateTensorDescriptor)
VRAMGOV_SUCCEEDS(cudnnSetTensorNdDescriptor)
VRAMGOV_SUCCEEDS(cudnnDestroyTensorDescriptor)

VRAMGOV_EXPORT int cudnnGetStream(void*, void** stream) {
  return locked([&](Process&) { put(stream, nullptr); });
}

VRAMGOV_EXPORT int cudnnBackendCreateDescriptor(int, void** descriptor) {
  return locked([&](Process& process) { put(descriptor, process.new_handle()); });
}

VRAMGOV_SUCCEEDS(cudnnBackendSetAttribute)
VRAMGOV_SUCCEEDS(cudnnBackendFinalize)
VRAMGOV_SUCCEEDS(cudnnBackendExecute)
VRAMGOV_SUCCEEDS(cudnnBackendDestroyDescriptor)

// Every graph has one engine, with no notes or needs that could make torch pass over it.
VRAMGOV_EXPORT int cudnnBackendGetAttribute(void*, int, int type, std::int64_t room,
                                            std::int64_t* count, void* elements) {
  if (count != nullptr) *count = type == kNumericalNote || type == kBehaviourNote ? 0 : 1;
  if (room <= 0 || elements == nullptr) return 0;
  if (type == kInt64) *static_cast<std::int64_t*>(elements) = 0;
  if (type == kInt32) *static_cast<std::int32_t*>(elements) = 0;
  return 0;
}

VRAMGOV_SUCCEEDS(cudnnBatchNormalizationForwardInference)
VRAMGOV_SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx)
VRAMGOV_SUCCEEDS(cudnnBatchNormalizationBackwardEx)

VRAMGOV_EXPORT int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*,
                                                                            void*, void*, void*,
                                                                            void*,
                                                                            std::size_t* bytes) {
  return put_no_bytes(bytes);
}

VRAMGOV_EXPORT int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*,
                                                                     void*, void*, void*, void*,
                                                                     void*, std::size_t* bytes) {
  return put_no_bytes(bytes);
}

VRAMGOV_EXPORT int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*,
                                                                        void*, std::size_t* bytes) {
  return put_no_bytes(bytes);
}

}  // namespace vramgov::dryrun
