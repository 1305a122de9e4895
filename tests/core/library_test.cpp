#include "os/library.h"

#include "check.h"

using namespace vramgov;

namespace {

int other_definition() { return 0; }

}  // namespace

// As when the loader has passed over a global definition of another version.
TEST(an_import_is_what_the_library_is_bound_to) {
  const auto library = Library::already_loaded("libstdc++.so.6");
  CHECK(library);
  if (!library) return;
  auto* real = library->imported<int()>("nanosleep");
  CHECK(real != nullptr && library->imported<int()>("cudaMalloc") == nullptr);
  library->rebind("nanosleep", other_definition);
  CHECK(library->imported<int()>("nanosleep") == other_definition);
  library->rebind("nanosleep", real);
}
