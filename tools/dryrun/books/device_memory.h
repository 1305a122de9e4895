#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "dryrun/books/ledger.h"
#include "dryrun/books/ranges.h"
#include "dryrun/books/shadow_memory.h"

namespace vramgov::dryrun {

// One process's memory on the devices. Its addresses are reserved from the kernel with no access
// and no RAM behind them. Methods throw Failure. Not thread-safe.
class DeviceMemory {
 public:
  using Handle = std::uint64_t;
  using Devices = std::bitset<kMaxDevices>;  // by index
  struct Extent {
    Address start;
    std::size_t bytes;
    int index;  // or kOnHost
    Devices accessors;
    bool is_virtual;
  };
  enum class Access { kNone = 0, kRead = 1, kReadWrite = 3 };

  static constexpr int kOnHost = Ledger::kHost;
  static constexpr std::size_t kGranularityBytes = 2 * kMiB;
  // A longer copy or fill moves nothing, and leaves zeros on the device.
  static constexpr std::size_t kLongestCopyBytes = kMiB;
  static constexpr std::size_t kKeptBytes = 64 * kMiB;

  explicit DeviceMemory(Ledger& ledger) : ledger_(ledger) {}
  ~DeviceMemory();
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;

  Address allocate(int index, std::size_t bytes);
  void free(Address start);
  // Frees what `allocate` gave out on a device, as the end of its context does.
  void free_all(int index);

  // Virtual memory. A handle's bytes come back once it is released and mapped nowhere.
  Address reserve(std::size_t bytes, std::size_t alignment);
  void unreserve(Address start, std::size_t bytes);
  Handle create(int index, std::size_t bytes, bool shareable = false);
  void release(Handle handle);
  void map(Address start, std::size_t bytes, Handle handle);
  void unmap(Address start, std::size_t bytes);
  // A new mapping has none. The range is made of whole mappings.
  void set_access(Address start, std::size_t bytes, int index, Access access);
  // A descriptor, too, keeps the bytes taken.
  int export_descriptor(Handle handle);
  Handle import_descriptor(int descriptor);

  // The allocation or mapping around an address.
  std::optional<Extent> find(Address address) const;
  // Whether every byte of the range has memory behind it, with at least that access.
  bool backed(Address start, std::size_t bytes, Access access = Access::kNone) const;
  // Throws if the range starts on the device but is not backed.
  bool on_device(Address start, std::size_t bytes, Access access) const;

  // Either side may be on the host.
  void copy(Address to, Address from, std::size_t bytes);
  void fill(Address start, std::byte value, std::size_t bytes);

  // A kernel may have written anywhere. A single number that is read back afterwards is zero
  // rather than what its address held before, so that code that branches on it repeats.
  void kernel_ran() { written_since_kernel_.clear(); }

 private:
  struct Charge;
  struct Reservation {
    std::size_t bytes;
    bool from_allocate;
  };
  struct Mapping {
    std::size_t bytes;
    std::shared_ptr<Charge> charge;
    Access access;
    Devices accessors;
  };

  Address take_addresses(std::size_t bytes, std::size_t alignment, bool from_allocate);
  bool is_stale_number(Address start, std::size_t bytes) const;
  // Throws unless the range is made of whole mappings of virtual memory.
  auto whole_mappings(Address start, std::size_t bytes);

  Ledger& ledger_;
  ShadowMemory shadow_{kKeptBytes};
  std::map<Address, std::size_t> written_since_kernel_;
  Ranges<Reservation> reservations_;
  Ranges<Mapping> mappings_;
  std::map<Handle, std::shared_ptr<Charge>> handles_;
  Handle last_handle_ = 0;
  Address last_asked_ = 0;
};

}  // namespace vramgov::dryrun
