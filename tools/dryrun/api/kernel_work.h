// What a kernel does, as far as the call that launches it shows.
#pragma once

#include <cstdint>
#include <string_view>

#include "dryrun/api/process.h"

namespace vramgov::dryrun {

// Adds an operand to the bytes of the device or, if it is mapped from there, of the host.
void add_operand(Process& process, KernelWork& work, Address start, double bytes, bool is_written);

// The kernels of torch and bitsandbytes whose time is that of their bytes are known by their names.
class KernelKind {
 public:
  KernelKind() = default;
  explicit KernelKind(std::string_view mangled_name);

  KernelWork work(Process& process, std::uint64_t blocks, void* const* arguments) const;

 private:
  enum class Family { kUnknown, kContiguous, kStrided, kForeach, kDequantize };

  Family family_ = Family::kUnknown;
  int operands_ = 0;
  int element_bytes_ = 4;
};

}  // namespace vramgov::dryrun
