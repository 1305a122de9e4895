#pragma once

#include <stdexcept>

namespace vramgov {

// The base of every error of ours. A message gives the operation, the numbers and what to try.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An argument that can never be right.
struct InvalidInput : Error {
  using Error::Error;
};

// No exact way to run the work fits in memory.
struct DoesNotFit : Error {
  using Error::Error;
};

}  // namespace vramgov
