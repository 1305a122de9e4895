// The driver's calls that pin host memory where it lies.
#pragma once

#include <cstddef>
#include <memory>

#include "base/units.h"

namespace vramgov {

// `gpu` is torch's index. Not thread-safe.
class Pinning {
 public:
  virtual ~Pinning() = default;

  // False if the driver refuses.
  virtual bool pin(int gpu, std::byte* start, Bytes size_bytes) noexcept = 0;
  // It waits for the GPU, which may still be copying there.
  virtual void unpin(int gpu, std::byte* start) noexcept = 0;
};

std::unique_ptr<Pinning> open_pinning();

}  // namespace vramgov
