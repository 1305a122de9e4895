// cuDNN's graphs: convolutions and attention, without workspaces. A convolution's work passes from
// its operation to each descriptor that is made from it, and so to the plan that is executed.
#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>

#include "dryrun/api/cudnn.h"

namespace vramgov::dryrun {
namespace {

// cudnnBackendAttributeType_t
constexpr int kInt64 = 3;
constexpr int kNumericalNote = 11;
constexpr int kDescriptor = 15;
constexpr int kBehaviourNote = 19;
constexpr int kInt32 = 23;

// cudnnBackendAttributeName_t. The lists are for the forward pass and the two gradients.
constexpr int kTensorDataType = 901;
constexpr int kTensorSizes = 902;
constexpr std::array kFilters{703, 709, 715};
constexpr std::array kInputs{704, 710, 716};
constexpr std::array kOutputs{705, 711, 717};

struct Node {
  // Of a tensor.
  int data_type = 0;
  double elements = 0;
  double first_size = 1;
  // Of a convolution.
  double filter_elements = 0;  // for one output channel
  KernelWork work;
  double output_elements = 0;
};

Precision precision_of(int data_type) {
  const std::size_t bytes = cudnn_element_bytes(data_type);
  if (bytes == 8) return Precision::kFloat64;
  // torch allows TF32 in convolutions by default.
  return bytes == 4 ? Precision::kTensorFloat32 : Precision::kFloat16;
}

void add_part(Node& node, int name, const Node& part) {
  const auto is_in = [&](const auto& names) {
    return std::count(names.begin(), names.end(), name);
  };
  if (part.work.flops > 0) node.work = part.work;
  if (is_in(kFilters) + is_in(kInputs) + is_in(kOutputs) == 0) return;
  if (is_in(kFilters) > 0) node.filter_elements = part.elements / part.first_size;
  if (is_in(kOutputs) > 0) node.output_elements = part.elements;
  node.work.flops = 2 * node.filter_elements * node.output_elements;
  node.work.precision = precision_of(part.data_type);
  node.work.device_bytes +=
      part.elements * static_cast<double>(cudnn_element_bytes(part.data_type));
}

}  // namespace

VRAMGOV_EXPORT int cudnnBackendCreateDescriptor(int, void** descriptor) {
  return create_descriptor<Node>(descriptor);
}

VRAMGOV_EXPORT int cudnnBackendDestroyDescriptor(void* descriptor) {
  return destroy_descriptor<Node>(descriptor);
}

VRAMGOV_SUCCEEDS(cudnnBackendFinalize)

VRAMGOV_EXPORT int cudnnBackendSetAttribute(void* descriptor, int name, int type,
                                            std::int64_t count, const void* elements) {
  if (count <= 0 || elements == nullptr) return 0;
  return cudnn_call([&] {
    require(descriptor != nullptr);
    Node& node = *static_cast<Node*>(descriptor);
    if (name == kTensorDataType) {
      node.data_type = *static_cast<const int*>(elements);
    } else if (name == kTensorSizes) {
      const std::span sizes(static_cast<const std::int64_t*>(elements), count);
      node.elements = std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies<double>());
      node.first_size = std::max(static_cast<double>(sizes.front()), 1.0);
    } else if (type == kDescriptor) {
      for (const Node* part : std::span(static_cast<const Node* const*>(elements), count)) {
        if (part != nullptr) add_part(node, name, *part);
      }
    }
  });
}

// Every graph has one engine, with no notes or needs that could make torch pass over it.
VRAMGOV_EXPORT int cudnnBackendGetAttribute(void* descriptor, int, int type, std::int64_t room,
                                            std::int64_t* count, void* elements) {
  if (count != nullptr) *count = type == kNumericalNote || type == kBehaviourNote ? 0 : 1;
  if (room <= 0 || elements == nullptr) return 0;
  if (type == kInt64) *static_cast<std::int64_t*>(elements) = 0;
  if (type == kInt32) *static_cast<std::int32_t*>(elements) = 0;
  if (type != kDescriptor) return 0;
  return cudnn_call([&] {
    if (Node* result = *static_cast<Node**>(elements)) {
      result->work = described<Node>(descriptor).work;
    }
  });
}

VRAMGOV_EXPORT int cudnnBackendExecute(const void* handle, const void* plan) {
  return locked([&](Process& process) { process.launch_with(handle, described<Node>(plan).work); });
}

}  // namespace vramgov::dryrun
