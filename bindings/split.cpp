#include "bindings.h"

void vramgov::bindings::bind_split(nb::module_&) {}
