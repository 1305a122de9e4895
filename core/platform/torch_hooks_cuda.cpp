// All that is known of the inside of libc10_cuda.so.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/error.h"
#include "platform/library.h"
#include "platform/torch_hooks.h"

namespace vramgov {
namespace {

// The runtime and the driver agree on these.
constexpr int kSuccess = 0;
constexpr int kOutOfMemory = 2;

using Handle = unsigned long long;  // CUmemGenericAllocationHandle
using Flags = unsigned long long;

// The start of CUmemAllocationProp.
struct AllocationProperties {
  int type;
  int handle_types;
  int location_type;
  int location_id;
};
constexpr int kLocationDevice = 1;

// c10::Device
struct TorchDevice {
  std::int8_t type;
  std::int8_t index;
};

struct Originals {
  int (*get_device)(int*);
  int (*malloc)(void**, std::size_t);
  int (*free)(void*);
  int (*create)(Handle*, std::size_t, const AllocationProperties*, Flags);
  int (*map)(Address, std::size_t, std::size_t, Handle, Flags);
  int (*unmap)(Address, std::size_t);
  int (*release)(Handle);
  void (*report_usage)(void*, std::int64_t, std::size_t, std::size_t, TorchDevice);
  void (*report_out_of_memory)(std::int64_t, std::size_t, std::size_t, TorchDevice);
} original;

std::array<std::atomic<CardAccount*>, 128> accounts;

CardAccount* account_of(int device) {
  return device >= 0 && device < std::ssize(accounts) ? accounts[device].load() : nullptr;
}

// Ask before freeing: afterwards, another device may be given the same address.
CardAccount* holder_of(Address address) {
  for (const auto& slot : accounts) {
    if (CardAccount* account = slot.load(); account && account->holds(address)) return account;
  }
  return nullptr;
}

// Pages of expandable segments between cuMemCreate and cuMemMap. Once mapped they are known by
// address, as those from before attaching are.
class UnmappedPages {
 public:
  struct Page {
    CardAccount* account;
    Bytes size_bytes;
  };

  // Never destroyed: torch may release pages while the process exits.
  static UnmappedPages& all() {
    static auto* const pages = new UnmappedPages;
    return *pages;
  }

  bool put(Handle handle, Page page) noexcept try {
    const std::lock_guard guard(mutex_);
    pages_[handle] = page;
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  std::optional<Page> take(Handle handle) noexcept {
    const std::lock_guard guard(mutex_);
    const auto entry = pages_.extract(handle);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Handle, Page> pages_;
};

int hooked_malloc(void** block, std::size_t size) {
  int device = -1;
  CardAccount* account = original.get_device(&device) == kSuccess ? account_of(device) : nullptr;
  if (account == nullptr) return original.malloc(block, size);
  const auto size_bytes = static_cast<Bytes>(std::min<std::size_t>(size, kUnlimited));
  if (!account->charge(size_bytes)) return kOutOfMemory;
  const int status = original.malloc(block, size);
  if (status == kSuccess) {
    account->place(reinterpret_cast<Address>(*block), size_bytes);
  } else {
    account->cancel(size_bytes);
  }
  return status;
}

int hooked_free(void* block) {
  const auto start = reinterpret_cast<Address>(block);
  CardAccount* account = holder_of(start);
  const int status = original.free(block);
  if (status == kSuccess && account != nullptr) account->credit(start, 1);
  return status;
}

int hooked_create(Handle* handle, std::size_t size, const AllocationProperties* where,
                  Flags flags) {
  CardAccount* account =
      where->location_type == kLocationDevice ? account_of(where->location_id) : nullptr;
  if (account == nullptr) return original.create(handle, size, where, flags);
  const auto size_bytes = static_cast<Bytes>(size);
  if (!account->charge(size_bytes)) return kOutOfMemory;
  int status = original.create(handle, size, where, flags);
  if (status == kSuccess && !UnmappedPages::all().put(*handle, {account, size_bytes})) {
    original.release(*handle);
    status = kOutOfMemory;
  }
  if (status != kSuccess) account->cancel(size_bytes);
  return status;
}

int hooked_map(Address start, std::size_t size, std::size_t offset, Handle handle, Flags flags) {
  const int status = original.map(start, size, offset, handle, flags);
  if (status != kSuccess) return status;
  if (const auto page = UnmappedPages::all().take(handle)) {
    page->account->place(start, page->size_bytes);
  }
  return status;
}

int hooked_unmap(Address start, std::size_t size) {
  CardAccount* account = holder_of(start);
  const int status = original.unmap(start, size);
  if (status == kSuccess && account != nullptr) account->credit(start, static_cast<Bytes>(size));
  return status;
}

int hooked_release(Handle handle) {
  // First, because the driver may give the same handle to another thread at once.
  const auto page = UnmappedPages::all().take(handle);
  const int status = original.release(handle);
  if (page) page->account->cancel(page->size_bytes);
  return status;
}

void hooked_report_usage(void* block, std::int64_t change, std::size_t allocated,
                         std::size_t reserved, TorchDevice device) {
  if (CardAccount* account = account_of(device.index)) {
    account->note_allocated(static_cast<Bytes>(allocated));
  }
  original.report_usage(block, change, allocated, reserved, device);
}

void hooked_report_out_of_memory(std::int64_t size, std::size_t allocated, std::size_t reserved,
                                 TorchDevice device) {
  if (CardAccount* account = account_of(device.index)) account->note_out_of_memory(size);
  original.report_out_of_memory(size, allocated, reserved, device);
}

template <class Function>
Function* required_import(const Library& c10, const char* symbol) {
  auto* function = c10.imported<Function>(symbol);
  if (function == nullptr) throw Error(std::string("libc10_cuda.so does not import ") + symbol);
  return function;
}

template <class Function>
void hook_import(const Library& c10, const char* symbol, Function*& saved, Function* hook) {
  saved = required_import<Function>(c10, symbol);
  c10.rebind(symbol, hook);
}

// c10::cuda::DriverAPI is a struct of function pointers whose order changes between releases, so a
// slot is found by its value: what the look-up that filled it gives for the name.
template <class Function>
void hook_driver_call(const Library& c10, const char* name, Function*& saved, Function* hook) {
  constexpr unsigned kVersion = 12000;
  constexpr int kFewestSlots = 20;  // in any release
  auto* table_of = c10.find<void**()>("_ZN3c104cuda9DriverAPI3getEv");
  if (table_of == nullptr) throw Error("libc10_cuda.so has no table of driver calls");
  void* address = nullptr;
  int found = 0;
  required_import<int(const char*, void**, unsigned, Flags, int*)>(
      c10, "cudaGetDriverEntryPointByVersion")(name, &address, kVersion, 0, &found);
  void** table = table_of();
  void** slot = std::find(table, table + kFewestSlots, address);
  if (address == nullptr || slot == table + kFewestSlots) {
    throw Error(std::string("torch's table of driver calls lacks ") + name);
  }
  saved = reinterpret_cast<Function*>(address);
  std::atomic_ref(*slot).store(reinterpret_cast<void*>(hook));
}

// Returns the cause if it fails. Hooks that are in place by then find no account and do nothing.
std::optional<std::string> install_hooks() try {
  const auto c10 = Library::already_loaded("libc10_cuda.so");
  if (!c10) return "torch's libc10_cuda.so is not loaded";
  UnmappedPages::all();
  original.get_device = required_import<int(int*)>(*c10, "cudaGetDevice");
  hook_import(*c10, "cudaFree", original.free, hooked_free);
  hook_import(*c10, "cudaMalloc", original.malloc, hooked_malloc);
  hook_import(*c10, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", original.report_usage,
              hooked_report_usage);
  hook_import(*c10, "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
              original.report_out_of_memory, hooked_report_out_of_memory);
  hook_driver_call(*c10, "cuMemRelease", original.release, hooked_release);
  hook_driver_call(*c10, "cuMemUnmap", original.unmap, hooked_unmap);
  hook_driver_call(*c10, "cuMemMap", original.map, hooked_map);
  hook_driver_call(*c10, "cuMemCreate", original.create, hooked_create);
  return std::nullopt;
} catch (const std::exception& error) {  // torch's own, too
  return error.what();
}

}  // namespace

void hook_torch_cuda(int device, CardAccount& account) {
  static const std::optional<std::string> failure = install_hooks();
  if (failure) throw Error(*failure);
  accounts.at(device) = &account;
}

void unhook_torch_cuda(int device) { accounts.at(device) = nullptr; }

}  // namespace vramgov
