// Getting single numbers from a card without waiting for it.
#pragma once

#include <cstdint>
#include <span>

#include "cuda/cuda_device.h"
#include "os/address.h"

namespace vramgov {

// Pinned words of the host. They are never freed: that would wait for the card, and a card that is
// far behind may still write to them.
class CardSlots {
 public:
  // Throws Error if the driver refuses.
  CardSlots(int card_index, std::size_t count);

  std::span<std::uint32_t> slots() const { return slots_; }
  // The word at `source` goes into the slot once `stream` has got there. False if it will not.
  bool request(std::uint32_t& slot, Address source, Address stream) noexcept;

 private:
  CudaDevice device_;
  DriverCall<void*, Address, std::size_t, Address> copy_{"cuMemcpyAsync"};
  std::span<std::uint32_t> slots_;
};

}  // namespace vramgov
