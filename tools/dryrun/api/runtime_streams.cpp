// The CUDA runtime: streams and events. Work is complete as soon as anyone asks. A query takes no
// simulated time, since its caller would have done something else meanwhile.
#include <algorithm>

#include "dryrun/api/call.h"

namespace vramgov::dryrun {
namespace {

constexpr int kLeastPriority = 0;
constexpr int kGreatestPriority = -5;
constexpr int kNotCapturing = 0;
constexpr unsigned kNonBlocking = 1;

}  // namespace

VRAMGOV_EXPORT int cudaDeviceSynchronize() {
  return context_call([](Process& process) {
    process.copies().wait_for_device(Process::current_ordinal());
    ++process.synchronisations;
  });
}

VRAMGOV_EXPORT int cudaStreamSynchronize(std::uintptr_t stream) {
  return context_call([&](Process& process) {
    process.copies().wait_for_stream(process.stream(stream));
    ++process.synchronisations;
  });
}

VRAMGOV_EXPORT int cudaEventSynchronize(EventId event) {
  return runtime_call([&](Process& process) {
    process.copies().wait_for_event(event);
    ++process.synchronisations;
  });
}

VRAMGOV_EXPORT int cudaStreamQuery(std::uintptr_t stream) {
  return runtime_call([&](Process& process) {
    process.copies().complete(process.streams.enqueue(process.stream(stream)));
  });
}

VRAMGOV_EXPORT int cudaEventQuery(EventId event) {
  return runtime_call(
      [&](Process& process) { process.copies().complete(process.streams.event_progress(event)); });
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

VRAMGOV_EXPORT int cudaStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
  return context_call([&](Process& process) {
    put(stream, process.new_handle());
    process.streams.create_stream(address(*stream), Process::current_ordinal(),
                                  (flags & kNonBlocking) == 0,
                                  std::clamp(priority, kGreatestPriority, kLeastPriority));
  });
}

VRAMGOV_EXPORT int cudaStreamCreate(void** stream) {
  return cudaStreamCreateWithPriority(stream, 0, kLeastPriority);
}

VRAMGOV_EXPORT int cudaStreamCreateWithFlags(void** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, kLeastPriority);
}

VRAMGOV_EXPORT int cudaStreamDestroy(StreamId stream) {
  return runtime_call([&](Process& process) { process.streams.destroy_stream(stream); });
}

VRAMGOV_EXPORT int cudaStreamGetPriority(std::uintptr_t stream, int* priority) {
  return runtime_call(
      [&](Process& process) { put(priority, process.streams.priority(process.stream(stream))); });
}

VRAMGOV_EXPORT int cudaStreamWaitEvent(std::uintptr_t stream, EventId event) {
  return runtime_call(
      [&](Process& process) { process.streams.wait_event(process.stream(stream), event); });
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

VRAMGOV_EXPORT int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) {
  if (function == nullptr) return last_error = kInvalidValue;
  const int status = cudaStreamQuery(address(stream));
  if (status == kSuccess) function(data);
  return status;
}

VRAMGOV_EXPORT int cudaStreamAddCallback(void* stream, void (*callback)(void*, int, void*),
                                         void* data) {
  if (callback == nullptr) return last_error = kInvalidValue;
  const int status = cudaStreamQuery(address(stream));
  if (status == kSuccess) callback(stream, kSuccess, data);
  return status;
}

VRAMGOV_EXPORT int cudaEventCreate(void** event) {
  return context_call([&](Process& process) {
    put(event, process.new_handle());
    process.streams.create_event(address(*event));
  });
}

VRAMGOV_EXPORT int cudaEventCreateWithFlags(void** event) { return cudaEventCreate(event); }

VRAMGOV_EXPORT int cudaEventElapsedTime(float* milliseconds, EventId start, EventId end) {
  return runtime_call([&](Process& process) {
    const double seconds =
        process.streams.event_progress(end).seconds - process.streams.event_progress(start).seconds;
    put(milliseconds, static_cast<float>(1000 * seconds));
  });
}

// A forked child may collect its parent's events.
VRAMGOV_EXPORT int cudaEventDestroy(EventId event) {
  return locked([&](Process& process) { process.streams.destroy_event(event); });
}

VRAMGOV_EXPORT int cudaEventRecord(EventId event, std::uintptr_t stream) {
  return runtime_call([&](Process& process) {
    process.streams.record(event, process.stream(stream), process.clock().now());
  });
}

VRAMGOV_EXPORT int cudaEventRecordWithFlags(EventId event, std::uintptr_t stream) {
  return cudaEventRecord(event, stream);
}

VRAMGOV_SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

}  // namespace vramgov::dryrun
