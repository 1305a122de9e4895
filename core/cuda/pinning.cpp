#include "cuda/pinning.h"

#include <map>

#include "cuda/cuda_device.h"

namespace vramgov {
namespace {

class DriverPinning final : public Pinning {
 public:
  bool pin(int gpu, std::byte* start, Bytes size_bytes) noexcept override {
    return on(gpu, [&] { return register_.succeeds(start, size_bytes, kRegisterPortable); });
  }

  void unpin(int gpu, std::byte* start) noexcept override {
    on(gpu, [&] {
      synchronise_.succeeds();
      return unregister_.succeeds(start);
    });
  }

 private:
  template <class Body>
  bool on(int gpu, const Body& body) noexcept try {
    const CudaDevice::Current current(devices_.try_emplace(gpu, gpu).first->second);
    return body();
  } catch (const std::exception&) {
    return false;
  }

  std::map<int, CudaDevice> devices_;
  DriverCall<void*, std::size_t, unsigned> register_{"cuMemHostRegister_v2"};
  DriverCall<void*> unregister_{"cuMemHostUnregister"};
  DriverCall<> synchronise_{"cuCtxSynchronize"};
};

}  // namespace

std::unique_ptr<Pinning> open_pinning() { return std::make_unique<DriverPinning>(); }

}  // namespace vramgov
