#include "split/trimming.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "step/padding.h"

namespace vramgov::bindings {
namespace {

void bind_padding(nb::module_& module) {
  nb::class_<Grid>(module, "Grid")
      .def("__init__", [](Grid* grid, std::uintptr_t address, std::int64_t row_stride_bytes,
                          std::int64_t column_stride_bytes, int element_bytes) {
        new (grid) Grid{reinterpret_cast<const std::byte*>(address), row_stride_bytes,
                        column_stride_bytes, element_bytes};
      });
  nb::class_<Mask>(module, "Mask")
      .def_ro("present", &Mask::present)
      .def_ro("is_solid", &Mask::is_solid);
  nb::class_<Padding>(module, "Padding")
      .def_ro("fills", &Padding::fills)
      .def_ro("lengths", &Padding::lengths)
      .def_ro("masks", &Padding::masks);
  module.def("find_padding", [](const std::vector<Grid>& grids, int samples, int width) {
    return find_padding(grids, samples, width);
  });
}

}  // namespace

void bind_trimming(nb::module_& module) {
  bind_padding(module);
  nb::enum_<LeafFacts::Kind>(module, "LeafKind")
      .value("DATA", LeafFacts::Kind::kData)
      .value("PADDED", LeafFacts::Kind::kPadded)
      .value("MASK", LeafFacts::Kind::kMask)
      .value("SOLID_MASK", LeafFacts::Kind::kSolidMask)
      .value("LENGTHS", LeafFacts::Kind::kLengths);
  nb::class_<LeafFacts>(module, "LeafFacts").def(nb::init<LeafFacts::Kind, int, double>());
  nb::class_<Literals>(module, "Literals")
      .def(nb::init<std::map<std::string, double>, std::string>());
  nb::class_<WidthTrace>(module, "WidthTrace").def(nb::init<Sizes, Trace, std::vector<Literals>>());
  nb::class_<TrimmingVerdict>(module, "TrimmingVerdict")
      .def_ro("obstacle", &TrimmingVerdict::obstacle)
      .def_ro("culprit", &TrimmingVerdict::culprit);
  module.def("prove_trimming", prove_trimming);
}

}  // namespace vramgov::bindings
