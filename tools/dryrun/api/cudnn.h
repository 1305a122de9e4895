// What cuDNN's entry points share.
#pragma once

#include <cstddef>
#include <vector>

#include "dryrun/api/call.h"

// The pair of entry points that make and end a descriptor with a `Type` behind it.
#define VRAMGOV_CUDNN_DESCRIPTOR(Type)                                                      \
  VRAMGOV_EXPORT int cudnnCreate##Type(void** out) { return create_descriptor<Type>(out); } \
  VRAMGOV_EXPORT int cudnnDestroy##Type(void* old) { return destroy_descriptor<Type>(old); }

namespace vramgov::dryrun {

struct TensorDescriptor {
  int data_type = 0;
  std::vector<int> sizes;
  std::vector<int> strides;
};

// Of a cudnnDataType_t that training takes: float, double, half or bfloat16.
inline std::size_t cudnn_element_bytes(int data_type) {
  constexpr int kFloat = 0;
  constexpr int kDouble = 1;
  if (data_type == kDouble) return 8;
  return data_type == kFloat ? 4 : 2;
}

template <class Descriptor>
const Descriptor& described(const void* descriptor) {
  require(descriptor != nullptr);
  return *static_cast<const Descriptor*>(descriptor);
}

template <class Body>
int cudnn_call(const Body& body) noexcept {
  constexpr int kBadParameter = 2000;
  return locked([&](Process&) { body(); }) == kSuccess ? 0 : kBadParameter;
}

template <class Descriptor>
int create_descriptor(void** descriptor) {
  return cudnn_call([&] {
    require(descriptor != nullptr);
    *descriptor = new Descriptor;
  });
}

template <class Descriptor>
int destroy_descriptor(void* descriptor) {
  delete static_cast<Descriptor*>(descriptor);
  return 0;
}

}  // namespace vramgov::dryrun
