// Making the scratch folder's stand-in for a real entry: first its attributes, later its bytes.
#pragma once

#include <string>

#include "sandbox/files/scratch.h"
#include "sandbox/files/system.h"

namespace vramgov::sandbox {

// Whether this user may change the mode of such a file.
bool is_mine(const struct stat& status);

// Makes `stub`, an empty entry with the attributes of `origin`. Its folder's times stay.
void make_stub(const std::string& origin, const struct stat& status, const std::string& stub);

// Gives `stub` the first `most` bytes of `origin`. Its attributes stay.
void fill_stub(const std::string& origin, const std::string& stub, Bytes most,
               const Scratch& scratch);

}  // namespace vramgov::sandbox
