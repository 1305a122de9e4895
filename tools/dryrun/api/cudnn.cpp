// cuDNN: handles, batch normalisation and grid sampling, all without workspaces.
#include "dryrun/api/cudnn.h"

#include <algorithm>
#include <cstdint>

namespace vramgov::dryrun {
namespace {

// A kernel that reads or writes a tensor of that shape so many times.
int pass_over(const void* handle, const void* descriptor, double times) {
  return locked([&](Process& process) {
    const auto& tensor = described<TensorDescriptor>(descriptor);
    double bytes = times * static_cast<double>(cudnn_element_bytes(tensor.data_type));
    for (const int size : tensor.sizes) bytes *= size;
    process.launch_with(handle, {.device_bytes = bytes});
  });
}

int put_no_bytes(std::size_t* bytes) {
  return locked([&](Process&) { put(bytes, 0); });
}

}  // namespace

VRAMGOV_CREATES(cudnnCreate)
VRAMGOV_SUCCEEDS(cudnnDestroy)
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

VRAMGOV_EXPORT int cudnnSetStream(const void* handle, std::uintptr_t stream) {
  return locked([&](Process& process) { process.libraries[handle].stream = stream; });
}

VRAMGOV_EXPORT int cudnnGetStream(const void* handle, std::uintptr_t* stream) {
  return locked([&](Process& process) { put(stream, process.libraries[handle].stream); });
}

VRAMGOV_EXPORT int cudnnBatchNormalizationForwardInference(const void* handle, int, void*, void*,
                                                           const void* input) {
  return pass_over(handle, input, 2);
}

VRAMGOV_EXPORT int cudnnBatchNormalizationForwardTrainingEx(const void* handle, int, int, void*,
                                                            void*, const void* input) {
  return pass_over(handle, input, 3);
}

VRAMGOV_EXPORT int cudnnBatchNormalizationBackwardEx(const void* handle, int, int, void*, void*,
                                                     void*, void*, const void* input) {
  return pass_over(handle, input, 5);
}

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
