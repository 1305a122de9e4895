#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace vramgov::bindings;
  bind_base(module);
  bind_memory(module);
  bind_control(module);
  bind_split(module);
}
