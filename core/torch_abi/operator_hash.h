// Hashes the operators that a thread calls, through torch's profiler callbacks.
// It costs a small fraction of what a Python dispatch mode does.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "os/address.h"

namespace vramgov {

// Each start acts on the calling thread, and must be followed by `stop`.
class OperatorHash {
 public:
  // Throws Error unless `library` is a loaded libtorch_cpu.so with the callbacks' functions.
  explicit OperatorHash(const std::string& library);

  // Of the operators' names alone.
  void start();
  // Also of their plain arguments, and of where the `known` tensors and storages are passed. Needs
  // successful probes.
  void start_exact(std::vector<Address> known);
  // Finds how torch keeps arguments, from an operator that has this many: the tensor, a list of two
  // and others, whose types count as plain from then on. `stop` returns 0 if they are not as
  // expected. Probes with different numbers rule out what earlier calls have left on the stack.
  void start_probe(Address tensor, Address storage, std::size_t arguments);
  std::uint64_t stop();

 private:
  void* add_ = nullptr;
  void* remove_ = nullptr;
  std::uint64_t handle_ = 0;
};

}  // namespace vramgov
