// The CUDA runtime: streams and events. Work is complete as soon as it is queued.
#include <algorithm>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

constexpr int kLeastPriority = 0;
constexpr int kGreatestPriority = -5;
constexpr int kNotCapturing = 0;

int synchronise() {
  return context_call([](Process& process) { ++process.synchronisations; });
}

}  // namespace

VRAMGOV_EXPORT int cudaDeviceSynchronize() { return synchronise(); }
VRAMGOV_EXPORT int cudaStreamSynchronize() { return synchronise(); }

VRAMGOV_EXPORT int cudaEventSynchronize() {
  return runtime_call([](Process& process) { ++process.synchronisations; });
}

VRAMGOV_EXPORT std::uint64_t vramgov_dryrun_synchronisations() {
  std::uint64_t count = 0;
  locked([&](Process& process) { count = process.synchronisations; });
  return count;
}

VRAMGOV_EXPORT int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = kLeastPriority;
  if (greatest != nullptr) *greatest = kGreatestPriority;
  return kSuccess;
}

VRAMGOV_EXPORT int cudaStreamCreateWithPriority(void** stream, unsigned, int priority) {
  return context_call([&](Process& process) {
    put(stream, process.new_handle());
    process.stream_priorities[*stream] = std::clamp(priority, kGreatestPriority, kLeastPriority);
  });
}

VRAMGOV_EXPORT int cudaStreamCreate(void** stream) {
  return cudaStreamCreateWithPriority(stream, 0, kLeastPriority);
}

VRAMGOV_EXPORT int cudaStreamCreateWithFlags(void** stream) { return cudaStreamCreate(stream); }

VRAMGOV_EXPORT int cudaStreamDestroy(void* stream) {
  return runtime_call([&](Process& process) {
    require(process.stream_priorities.erase(stream) == 1, kInvalidHandle);
  });
}

VRAMGOV_EXPORT int cudaStreamGetPriority(void* stream, int* priority) {
  return runtime_call([&](Process& process) {
    const auto at = process.stream_priorities.find(stream);
    put(priority, at == process.stream_priorities.end() ? kLeastPriority : at->second);
  });
}

VRAMGOV_EXPORT int cudaStreamIsCapturing(void*, int* status) {
  return runtime_call([&](Process&) { put(status, kNotCapturing); });
}

// The further results are defined only during a capture.
VRAMGOV_EXPORT int cudaStreamGetCaptureInfo(void* stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

VRAMGOV_EXPORT int cudaStreamGetCaptureInfo_v2(void* stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

VRAMGOV_EXPORT int cudaLaunchHostFunc(void*, void (*function)(void*), void* data) {
  if (function == nullptr) return last_error = kInvalidValue;
  function(data);
  return kSuccess;
}

VRAMGOV_EXPORT int cudaStreamAddCallback(void* stream, void (*callback)(void*, int, void*),
                                         void* data) {
  if (callback == nullptr) return last_error = kInvalidValue;
  callback(stream, kSuccess, data);
  return kSuccess;
}

VRAMGOV_EXPORT int cudaEventCreate(void** event) {
  return context_call([&](Process& process) { put(event, process.new_handle()); });
}

VRAMGOV_EXPORT int cudaEventCreateWithFlags(void** event) { return cudaEventCreate(event); }

VRAMGOV_EXPORT int cudaEventElapsedTime(float* milliseconds) {
  return runtime_call([&](Process&) { put(milliseconds, 0.0F); });
}

VRAMGOV_SUCCEEDS(cudaEventDestroy)
VRAMGOV_SUCCEEDS(cudaEventQuery)
VRAMGOV_SUCCEEDS(cudaEventRecord)
VRAMGOV_SUCCEEDS(cudaEventRecordWithFlags)
VRAMGOV_SUCCEEDS(cudaStreamQuery)
VRAMGOV_SUCCEEDS(cudaStreamWaitEvent)
VRAMGOV_SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

}  // namespace vramgov::dryrun
