#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "os/page_range.h"
#include "savings/lower_tier.h"
#include "savings/schedule.h"

namespace vramgov::bindings {
namespace {

using namespace transfer;
using HostBuffer = nb::ndarray<nb::numpy, std::uint8_t>;

template <bool kBeneathGpu>
void give_buffer(void* start) noexcept {
  LowerTier::beneath(kBeneathGpu).give(static_cast<std::byte*>(start));
}

std::optional<HostBuffer> take_buffer(LowerTier& tier, std::size_t size_bytes, int gpu,
                                      bool is_lasting, Bytes spare_bytes) {
  std::byte* start = tier.take({static_cast<Bytes>(size_bytes), gpu, is_lasting}, spare_bytes);
  if (start == nullptr) return std::nullopt;
  const nb::capsule owner(start, gpu >= 0 ? give_buffer<true> : give_buffer<false>);
  return HostBuffer(start, {size_bytes}, owner);
}

}  // namespace

void bind_transfer(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Schedule>(module, "Schedule")
      .def(nb::init<Bytes>())
      .def("expect", &Schedule::expect)
      .def("use", &Schedule::use)
      .def("send", &Schedule::send)
      .def("forget_sends", &Schedule::forget_sends);
  nb::class_<HostBudget>(module, "HostBudget")
      .def(nb::init<std::optional<Bytes>, std::string>(), "bytes"_a.none(), "spill_folder"_a);
  nb::class_<LowerTierUsage>(module, "LowerTierUsage")
      .def_ro("pinned_bytes", &LowerTierUsage::pinned_bytes)
      .def_ro("pageable_bytes", &LowerTierUsage::pageable_bytes)
      .def_ro("file_bytes", &LowerTierUsage::file_bytes)
      .def_ro("peak_host_bytes", &LowerTierUsage::peak_host_bytes)
      .def_ro("stored_bytes", &LowerTierUsage::stored_bytes);
  nb::class_<LowerTier>(module, "LowerTier")
      .def_static("beneath", &LowerTier::beneath, "gpu"_a, nb::rv_policy::reference)
      .def("open", &LowerTier::open)
      .def("close", &LowerTier::close, WithoutGil())
      .def("room_bytes", &LowerTier::room_bytes)
      .def("unused_budget_bytes", &LowerTier::unused_budget_bytes)
      .def("describe", &LowerTier::describe)
      .def("usage", &LowerTier::usage)
      .def("take", take_buffer)
      .def("contains",
           [](LowerTier& tier, std::uintptr_t address) {
             return tier.contains(reinterpret_cast<const std::byte*>(address));
           })
      .def("end_step", &LowerTier::end_step, WithoutGil())
      .def("release_idle", &LowerTier::release_idle, WithoutGil());
  module.def(
      "lower_tier_usage", [](bool gpu) { return LowerTier::beneath(gpu).usage(); }, "gpu"_a = true);
  module.def("accumulation_window_bytes", accumulation_window_bytes);
  module.def("trim_malloc", trim_malloc, WithoutGil());
  module.def("plannable_bytes", plannable_bytes);
}

}  // namespace vramgov::bindings
