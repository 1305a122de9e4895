#include "platform/card.h"

#include <string>

#include "base/error.h"
#include "platform/library.h"
#include "platform/nvml.h"

namespace vramgov {
namespace {

constexpr int kAttributeIntegrated = 18;

Library load_driver() {
  const auto driver = Library::load("libcuda.so.1");
  if (!driver) throw Error("Cannot load libcuda.so.1. Install NVIDIA's driver.");
  return *driver;
}

// A function of the driver, which throws Error where it fails.
template <class... Arguments>
class DriverCall {
 public:
  DriverCall(const Library& driver, const char* name)
      : driver_(driver), name_(name), function_(driver.find<int(Arguments...)>(name)) {
    if (function_ == nullptr) {
      throw Error(std::string("The CUDA driver lacks ") + name + ". Install a newer driver.");
    }
  }

  void operator()(Arguments... arguments) const {
    const int status = function_(arguments...);
    if (status == 0) return;
    const char* cause = nullptr;
    if (auto* name_of = driver_.find<int(int, const char**)>("cuGetErrorName")) {
      name_of(status, &cause);
    }
    throw Error(std::string("Cannot read the card's memory: ") + name_ + " gave " +
                (cause != nullptr ? cause : "error " + std::to_string(status)) +
                ". Check that torch can use the device in this process.");
  }

 private:
  Library driver_;
  const char* name_;
  int (*function_)(Arguments...);
};

class DriverCard final : public Card {
 public:
  DriverCard(const Library& driver, int index)
      : push_context_(driver, "cuCtxPushCurrent_v2"),
        pop_context_(driver, "cuCtxPopCurrent_v2"),
        get_memory_(driver, "cuMemGetInfo_v2") {
    int device = 0;
    Uuid uuid{};
    DriverCall<unsigned>{driver, "cuInit"}(0);
    DriverCall<int*, int>{driver, "cuDeviceGet"}(&device, index);
    DriverCall<int*, int, int>{driver, "cuDeviceGetAttribute"}(&integrated_, kAttributeIntegrated,
                                                               device);
    // Unlike the first version, this one names the MIG instance rather than its parent.
    DriverCall<Uuid*, int>{driver, "cuDeviceGetUuid_v2"}(&uuid, device);
    // The context that torch uses, so the sensor takes no memory of its own.
    DriverCall<void**, int>{driver, "cuDevicePrimaryCtxRetain"}(&context_, device);
    nvml_ = NvmlDevice::find(uuid);
  }

  bool is_integrated() const override { return integrated_ != 0; }

  CardMemory memory() override {
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    void* popped = nullptr;
    push_context_(context_);
    try {
      get_memory_(&free_bytes, &total_bytes);
    } catch (const Error&) {
      pop_context_(&popped);
      throw;
    }
    pop_context_(&popped);
    return {static_cast<Bytes>(free_bytes), static_cast<Bytes>(total_bytes)};
  }

  std::optional<Bytes> dedicated_free_bytes() override {
    return nvml_ ? nvml_->free_bytes() : std::nullopt;
  }

  std::vector<CardProcess> processes() override {
    return nvml_ ? nvml_->processes() : std::vector<CardProcess>{};
  }

 private:
  DriverCall<void*> push_context_;
  DriverCall<void**> pop_context_;
  DriverCall<std::size_t*, std::size_t*> get_memory_;
  void* context_ = nullptr;
  int integrated_ = 0;
  std::optional<NvmlDevice> nvml_;
};

}  // namespace

std::unique_ptr<Card> open_card(int index) {
  return std::make_unique<DriverCard>(load_driver(), index);
}

}  // namespace vramgov
