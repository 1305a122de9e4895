#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "memory/cpu_memory.h"
#include "memory/cuda_memory.h"

void vramgov::bindings::bind_memory(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<Sampler>(module, "Sampler")
      .def("open", &Sampler::open)
      .def("close", &Sampler::close)
      .def("stop", &Sampler::stop)
      .def("supply", &Sampler::supply);

  nb::class_<HostHeap>(module, "HostHeap")
      .def("usage", &HostHeap::usage)
      .def("restart_peak", &HostHeap::restart_peak)
      .def("set_limit", &HostHeap::set_limit)
      .def("release_cache", &HostHeap::release_cache, WithoutGil())
      .def("adopt", &HostHeap::adopt)
      .def("disown", &HostHeap::disown)
      .def("counts", &HostHeap::counts);

  nb::class_<CpuMemory>(module, "CpuMemory")
      .def_static("attach", &CpuMemory::attach, nb::rv_policy::reference)
      .def_prop_ro("heap", &CpuMemory::heap)
      .def_prop_ro("sampler", &CpuMemory::sampler)
      .def("open", &CpuMemory::open, nb::arg("keep_free_bytes").none())
      .def("close", &CpuMemory::close);

  nb::class_<Segment>(module, "Segment").def(nb::init<Address, Bytes, bool>());

  nb::class_<CardLedger>(module, "CardLedger")
      .def("seed", &CardLedger::seed)
      .def("usage", &CardLedger::usage)
      .def("restart_peak", &CardLedger::restart_peak)
      .def("set_limit", &CardLedger::set_limit)
      .def("note_cache_emptied", &CardLedger::note_cache_emptied);

  nb::class_<CudaMemory>(module, "CudaMemory")
      .def_static("create", &CudaMemory::create, nb::rv_policy::reference)
      .def("hook", &CudaMemory::hook)
      .def("unhook", &CudaMemory::unhook)
      .def_prop_ro("ledger", &CudaMemory::ledger)
      .def_prop_ro("sampler", &CudaMemory::sampler);
}
