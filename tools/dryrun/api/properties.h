// What a device says about itself.
#pragma once

#include <cstddef>

#include "dryrun/books/card.h"

namespace vramgov::dryrun {

// `which` is a CUdevice_attribute or cudaDeviceAttr. Features that are not imitated read as 0.
int attribute(const Card& card, int index, int which);

// Fills a cudaDeviceProp, whose layout changed with CUDA 13.
void write_properties(const Card& card, int index, int runtime_major, std::byte* out);

}  // namespace vramgov::dryrun
