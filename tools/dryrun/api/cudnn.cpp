// cuDNN: graphs (convolutions and attention), batch normalisation and grid sampling, all without
// workspaces.
#include "dryrun/api/cudnn.h"

#include <algorithm>
#include <cstdint>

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
VRAMGOV_CUDNN_DESCRIPTOR(TensorDescriptor)

VRAMGOV_EXPORT int cudnnSetTensorNdDescriptor(TensorDescriptor* tensor, int data_type, int rank,
                                              const int* sizes, const int* strides) {
  return cudnn_call([&] {
    require(rank > 0 && sizes != nullptr && strides != nullptr);
    put(tensor, TensorDescriptor{data_type, {sizes, sizes + rank}, {strides, strides + rank}});
  });
}

VRAMGOV_EXPORT int cudnnGetTensorNdDescriptor(const void* descriptor, int room, int* data_type,
                                              int* rank, int* sizes, int* strides) {
  return cudnn_call([&] {
    const auto& tensor = described<TensorDescriptor>(descriptor);
    require(room >= 0 && sizes != nullptr && strides != nullptr);
    put(data_type, tensor.data_type);
    put(rank, static_cast<int>(tensor.sizes.size()));
    std::copy_n(tensor.sizes.begin(), std::min(room, *rank), sizes);
    std::copy_n(tensor.strides.begin(), std::min(room, *rank), strides);
  });
}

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

VRAMGOV_CREATES(cudnnCreateSpatialTransformerDescriptor)
VRAMGOV_SUCCEEDS(cudnnSetSpatialTransformerNdDescriptor)
VRAMGOV_SUCCEEDS(cudnnDestroySpatialTransformerDescriptor)
VRAMGOV_SUCCEEDS(cudnnSpatialTfGridGeneratorForward)
VRAMGOV_SUCCEEDS(cudnnSpatialTfGridGeneratorBackward)
VRAMGOV_SUCCEEDS(cudnnSpatialTfSamplerForward)
VRAMGOV_SUCCEEDS(cudnnSpatialTfSamplerBackward)

}  // namespace vramgov::dryrun
