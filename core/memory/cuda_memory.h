// A CUDA device: its ledger, and what the card can supply to it.
#pragma once

#include "memory/card_ledger.h"
#include "memory/sampler.h"
#include "platform/card_sensor.h"

namespace vramgov {

// Thread-safe.
class CudaMemory {
 public:
  // Never destroyed, since torch frees memory until the process is gone. Make one per device.
  static CudaMemory& create(int device);

  // Puts the ledger beneath torch's allocator. Throws Error, with the cause, if it cannot.
  void hook() { hook_torch_cuda(device_, ledger_); }
  void unhook() { unhook_torch_cuda(device_); }

  CardLedger& ledger() { return ledger_; }
  Sampler& sampler() { return sampler_; }

 private:
  explicit CudaMemory(int device);

  int device_;
  CardLedger ledger_;
  CardSensor sensor_;
  Sampler sampler_;
};

}  // namespace vramgov
