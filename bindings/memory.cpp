#include "bindings.h"

void vramgov::bindings::bind_memory(nb::module_&) {}
