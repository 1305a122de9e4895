// Rules of the real driver that the dry-run GPU does not enforce.
#include <utility>

#include "check.h"
#include "cuda/card.h"
#include "cuda/card_driver.h"
#include "cuda/cuda_device.h"

using namespace vramgov;

namespace {

constexpr int kInvalidContext = 201;
constexpr int kForbiddenInCapture = 900;

int capture_mode = 0;  // "global", while another thread captures a graph
int current_contexts = 0;
int host_queries = 0;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit() { return kSuccess; }
int cuDeviceGet() { return kSuccess; }
int cuDeviceGetUuid_v2() { return kSuccess; }
int cuDeviceTotalMem_v2() { return kSuccess; }

int cuDeviceGetAttribute(int* value) {
  *value = 1;
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(void** context) {
  *context = &current_contexts;
  return kSuccess;
}

int cuCtxPushCurrent_v2() {
  ++current_contexts;
  return kSuccess;
}

int cuCtxPopCurrent_v2() {
  --current_contexts;
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

int cuMemGetInfo_v2(std::size_t* free_bytes) {
  *free_bytes = kGiB;
  return capture_mode == kRelaxedCapture ? kSuccess : kForbiddenInCapture;
}

int cuMemGetAllocationGranularity(std::size_t* bytes, const PageProperties* properties) {
  host_queries += properties->location.type != PageLocation::kDevice ? 1 : 0;
  *bytes = kCardGrainBytes;
  return current_contexts > 0 ? kSuccess : kInvalidContext;
}
}
#pragma GCC visibility pop

TEST(a_reading_does_not_spoil_a_capture_and_leaves_the_thread_as_it_was) {
  CudaDevice device(0);
  CHECK(open_card(device)->memory().free_bytes == kGiB);
  CHECK(capture_mode == 0 && current_contexts == 0);
}

TEST(pages_on_the_host_are_tried_only_for_spilling) {
  CudaDevice device(0);
  const auto driver = open_card_driver(device);
  CHECK(driver->abilities().virtual_memory && host_queries == 0);
  CHECK(driver->spill_abilities().pinning && host_queries > 0);
}
