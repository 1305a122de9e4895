#include "memory/cuda_memory.h"

namespace vramgov {

CudaMemory& CudaMemory::create(int device) { return *new CudaMemory(device); }

CudaMemory::CudaMemory(int device)
    : device_(device),
      sensor_(open_card(device), [this] { return ledger_.usage().reserved_bytes; }),
      sampler_([this](bool background) { return sensor_.read(background); }) {}

}  // namespace vramgov
