#include "cuda/card_slots.h"

namespace vramgov {

CardSlots::CardSlots(int card_index, std::size_t count) : device_(card_index) {
  const CudaDevice::Current current(device_);
  void* start = nullptr;
  DriverCall<void**, std::size_t, unsigned>{"cuMemHostAlloc"}(&start, count * sizeof slots_[0], 0);
  slots_ = {static_cast<std::uint32_t*>(start), count};
}

bool CardSlots::request(std::uint32_t& slot, Address source, Address stream) noexcept try {
  const CudaDevice::Current current(device_);
  return copy_.succeeds(&slot, source, sizeof slot, stream);
} catch (const std::exception&) {
  return false;
}

}  // namespace vramgov
