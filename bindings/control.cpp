#include "bindings.h"

void vramgov::bindings::bind_control(nb::module_&) {}
