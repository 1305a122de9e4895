// What a kernel does, as far as the call that launches it shows.
#pragma once

#include <cstdint>
#include <string_view>

#include "dryrun/api/process.h"

namespace vramgov::dryrun {

// Adds an operand to the bytes of the device or, if it is mapped from there, of the host.
void add_operand(Process& process, KernelWork& work, Address start, double bytes, bool is_written);

// The common kernels of torch and bitsandbytes are known by their names. Others do no work.
class KernelKind {
 public:
  KernelKind() = default;
  explicit KernelKind(std::string_view mangled_name);

  KernelWork work(Process& process, std::uint64_t blocks, void* const* arguments) const;

 private:
  enum class Family {
    kUnknown,
    kContiguous,
    kStrided,
    kForeach,
    kDequantize,
    kFourBitProduct,
    kSweep
  };

  Family family_ = Family::kUnknown;
  int operands_ = 0;
  std::size_t sweep_ = 0;
  int element_bytes_ = 4;
};

}  // namespace vramgov::dryrun
