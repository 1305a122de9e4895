// The driver's calls for memory that we place ourselves.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/units.h"
#include "os/address.h"
#include "os/descriptor.h"

namespace vramgov {

class CudaDevice;

// Physical memory, which has no address until it is mapped: a CUmemGenericAllocationHandle.
using PageHandle = std::uint64_t;

// Every size and address given to a `CardDriver` is a multiple of this.
inline constexpr Bytes kCardGrainBytes = 2 * kMiB;

struct CardAbilities {
  bool virtual_memory = false;  // pages on the card
  bool sharing = false;         // of those, as descriptors
};

struct SpillAbilities {
  bool host_pages = false;  // pages on the host, which map beside the card's
  bool pinning = false;     // whole blocks of host memory that the card can address
};

// What keeps a card from spilling, and what to do about it.
std::optional<std::string> spill_obstacle(const SpillAbilities& abilities,
                                          bool expandable_segments);

// Nothing or false means that the driver refused. Not thread-safe.
class CardDriver {
 public:
  virtual ~CardDriver() = default;

  virtual CardAbilities abilities() noexcept = 0;
  // The first call tries pages on the host out, for which it needs a context.
  virtual SpillAbilities spill_abilities() noexcept = 0;

  virtual std::optional<PageHandle> create(Bytes size_bytes, bool on_host) noexcept = 0;
  // Releasing and exporting make no context where there is none.
  virtual void release(PageHandle page) noexcept = 0;
  // These two throw Error. The descriptor keeps the memory taken, in whichever process it is.
  virtual Descriptor export_page(PageHandle page) = 0;
  virtual PageHandle import_page(const Descriptor& descriptor) = 0;

  virtual std::optional<Address> take_addresses(Bytes size_bytes) noexcept = 0;
  virtual void free_addresses(Address start, Bytes size_bytes) noexcept = 0;
  // The whole page, for this card and its peers to read and write.
  virtual bool map(Address start, Bytes size_bytes, PageHandle page) noexcept = 0;
  virtual void unmap(Address start, Bytes size_bytes) noexcept = 0;

  virtual std::optional<Address> pin(Bytes size_bytes) noexcept = 0;
  virtual void unpin(Address start) noexcept = 0;

  // cudaFree waits for the device, and torch relies on that. Unmapping does not.
  virtual void synchronise() noexcept = 0;
};

std::unique_ptr<CardDriver> open_card_driver(CudaDevice& device);

}  // namespace vramgov
