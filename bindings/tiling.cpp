#include "savings/tiling.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "split/tiles.h"

namespace vramgov::bindings {

void bind_tiling(nb::module_& module) {
  using namespace plan;
  nb::class_<Footprint>(module, "Footprint")
      .def_ro("saved_bytes", &Footprint::saved_bytes)
      .def_ro("output_bytes", &Footprint::output_bytes)
      .def_ro("is_complete", &Footprint::is_complete)
      .def_ro("passing_bytes", &Footprint::passing_bytes)
      .def_prop_ro("training_bytes", &Footprint::training_bytes)
      .def("guessed", &Footprint::guessed);
  nb::enum_<TileNeed>(module, "TileNeed")
      .value("none", TileNeed::kNone)
      .value("without_draws", TileNeed::kWithoutDraws)
      .value("all", TileNeed::kAll);
  nb::class_<TilePolicy>(module, "TilePolicy")
      .def(nb::init<const std::vector<Group>&, const Situation&, Aim, int, bool>())
      .def("may_be_too_large", &TilePolicy::may_be_too_large)
      .def("need_of_block", &TilePolicy::need_of_block)
      .def("tiles_for", &TilePolicy::tiles_for)
      .def("is_still_too_large", &TilePolicy::is_still_too_large)
      .def("offloads_remade", &TilePolicy::offloads_remade)
      .def("may_tile_stack", &TilePolicy::may_tile_stack)
      .def("tiles_for_stack", &TilePolicy::tiles_for_stack)
      .def("prefers_blocks", &TilePolicy::prefers_blocks)
      .def("must_tile_operators", &TilePolicy::must_tile_operators)
      .def("tiles_for_operators", &TilePolicy::tiles_for_operators)
      .def("could_do_more", &TilePolicy::could_do_more)
      .def("had_more_room", &TilePolicy::had_more_room)
      .def("could_relax", &TilePolicy::could_relax);
  module.def("tile_sizes", tile_sizes);
  module.def("footprint_of", footprint_of);
  module.def("separate_tiles", separate_tiles);
}

}  // namespace vramgov::bindings
