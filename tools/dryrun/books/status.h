#pragma once

#include <exception>

namespace vramgov::dryrun {

// CUresult and cudaError_t give these the same numbers.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kOperatingSystem = 304,
  kInvalidHandle = 400,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotSupported = 801,
};

// Ends a call. The entry point catches it and returns the status.
struct Failure : std::exception {
  explicit Failure(Status reason) : status(reason) {}
  Status status;
};

inline void require(bool holds, Status otherwise = kInvalidValue) {
  if (!holds) throw Failure{otherwise};
}

}  // namespace vramgov::dryrun
