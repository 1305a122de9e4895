#include "dryrun/api/properties.h"

#include <array>
#include <cstring>
#include <limits>

namespace vramgov::dryrun {
namespace {

// torch chooses attention kernels by these, and sizes some scratch buffers.
struct Generation {
  int capability;
  int multiprocessors;
  int threads_per_multiprocessor;
  int blocks_per_multiprocessor;
  int shared_kib_per_multiprocessor;
  int shared_kib_per_block;
};

constexpr std::array<Generation, 9> kGenerations = {{
    {60, 56, 2048, 32, 64, 48},
    {70, 80, 2048, 32, 96, 96},
    {75, 40, 1024, 16, 64, 64},
    {80, 108, 2048, 32, 164, 163},
    {86, 82, 1536, 16, 100, 99},
    {89, 128, 1536, 24, 100, 99},
    {90, 132, 2048, 32, 228, 227},
    {100, 148, 2048, 32, 228, 227},
    {120, 170, 1536, 24, 100, 99},
}};

Generation generation_of(const Card& card) {
  Generation found = kGenerations.front();
  for (const Generation& generation : kGenerations) {
    if (generation.capability <= card.major * 10 + card.minor) found = generation;
  }
  return found;
}

struct Property {
  int attribute;
  int value;
  // Where cudaDeviceProp has it; 0 if we give it only as an attribute.
  int offset_in_12 = 0;
  int offset_in_13 = 0;
  bool is_size = false;
};

auto properties_of(const Card& card, int index) {
  const Generation generation = generation_of(card);
  return std::to_array<Property>({
      {1, 1024, 320, 320},                                    // maxThreadsPerBlock
      {2, 1024, 324, 324},                                    // maxThreadsDim
      {3, 1024, 328, 328},                                    //
      {4, 64, 332, 332},                                      //
      {5, std::numeric_limits<int>::max(), 336, 336},         // maxGridSize
      {6, 65535, 340, 340},                                   //
      {7, 65535, 344, 344},                                   //
      {8, 48 * 1024, 296, 296, true},                         // sharedMemPerBlock
      {9, 64 * 1024, 352, 352, true},                         // totalConstMem
      {10, 32, 308, 308},                                     // warpSize
      {12, 65536, 304, 304},                                  // regsPerBlock
      {13, 1'500'000},                                        // clock in kHz
      {16, generation.multiprocessors, 388, 384},             // multiProcessorCount
      {19, 1, 400, 392},                                      // canMapHostMemory
      {31, 1, 576, 560},                                      // concurrentKernels
      {33, Card::pci_bus(index), 584, 568},                   // pciBusID
      {36, 9'000'000},                                        // memory clock in kHz
      {37, 384, 612, 592},                                    // memoryBusWidth
      {38, 6 * kMiB, 616, 596},                               // l2CacheSize
      {39, generation.threads_per_multiprocessor, 624, 604},  // maxThreadsPerMultiProcessor
      {41, 1, 604, 588},                                      // unifiedAddressing
      {75, card.major, 360, 360},                             // major
      {76, card.minor, 364, 364},                             // minor
      {78, 1, 628, 608},                                      // streamPrioritiesSupported
      {81, generation.shared_kib_per_multiprocessor * 1024, 640, 624, true},  // sharedMemPerM...
      {82, 65536, 648, 632},                                         // regsPerMultiprocessor
      {83, 1, 652, 636},                                             // managedMemory
      {89, 1, 676, 656},                                             // concurrentManagedAccess
      {97, generation.shared_kib_per_block * 1024, 696, 672, true},  // sharedMemPerBlockOptin
      {99, 1},                                                       // host registration
      {102, !card.lacks_virtual_memory},                             // virtual memory
      {103, !card.lacks_sharing},                                    // handles as file descriptors
      {106, generation.blocks_per_multiprocessor, 712, 688},         // maxBlocksPerMultiProcessor
  });
}

template <class Value>
void write_at(std::byte* out, const Value& value) {
  std::memcpy(out, &value, sizeof value);
}

}  // namespace

int attribute(const Card& card, int index, int which) {
  for (const Property& property : properties_of(card, index)) {
    if (property.attribute == which) return property.value;
  }
  return 0;
}

void write_properties(const Card& card, int index, int runtime_major, std::byte* out) {
  const bool old_layout = runtime_major < 13;
  std::memset(out, 0, old_layout ? 1032 : 1008);
  std::memcpy(out, kDeviceName, std::strlen(kDeviceName) + 1);
  write_at(out + 256, Card::uuid(index));
  write_at(out + 288, card.memory_bytes);
  for (const Property& property : properties_of(card, index)) {
    const int offset = old_layout ? property.offset_in_12 : property.offset_in_13;
    if (offset == 0) continue;
    if (property.is_size) {
      write_at(out + offset, static_cast<std::size_t>(property.value));
    } else {
      write_at(out + offset, property.value);
    }
  }
}

}  // namespace vramgov::dryrun
