#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

#include "check.h"
#include "dryrun/books/device_memory.h"
#include "dryrun/books/status.h"

using namespace vramgov;
using namespace vramgov::dryrun;

namespace {

constexpr std::size_t kGranule = DeviceMemory::kGranularityBytes;

Ledger new_ledger(Bytes capacity_bytes) {
  const int file = memfd_create("ledger", 0);
  struct Closer {
    int file;
    ~Closer() { close(file); }
  } const closer{file};
  return {"/proc/self/fd/" + std::to_string(file), capacity_bytes};
}

template <class Body>
bool fails_with(Status status, const Body& body) {
  try {
    body();
  } catch (const Failure& failure) {
    return failure.status == status;
  }
  return false;
}

Address address(std::vector<std::byte>& bytes) { return reinterpret_cast<Address>(bytes.data()); }

}  // namespace

TEST(copies_and_fills_agree_with_real_memory) {
  constexpr std::size_t kBytes = 40'000;
  Ledger ledger = new_ledger(kGiB);
  DeviceMemory memory(ledger);
  const Address start = memory.allocate(0, kBytes);
  std::vector<std::byte> model(kBytes);
  std::vector<std::byte> host(kBytes);
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  for (int step = 0; step < 1000; ++step) {
    const std::size_t bytes = random() % 13'000;
    const std::size_t to = random() % (kBytes - bytes + 1);
    const std::size_t from = random() % (kBytes - bytes + 1);
    if (step % 3 == 0) {
      std::generate_n(host.begin(), bytes, [&] { return static_cast<std::byte>(random()); });
      memory.copy(start + to, address(host), bytes);
      std::copy_n(host.begin(), bytes, model.begin() + to);
    } else if (step % 3 == 1) {
      const auto value = static_cast<std::byte>(random() % 2 * 0xab);
      memory.fill(start + to, value, bytes);
      std::fill_n(model.begin() + to, bytes, value);
    } else {
      memory.copy(start + to, start + from, bytes);
      std::copy_n(host.begin() + from, bytes, model.begin() + to);
    }
    memory.copy(address(host), start, kBytes);
    CHECK(host == model);
  }
}

TEST(contents_keep_only_the_pages_used_last) {
  constexpr std::size_t kPage = ShadowMemory::kPageBytes;
  ShadowMemory contents(4 * kPage);
  const std::byte one{1};
  std::byte read{};
  for (Address page = 0; page < 100; ++page) {
    contents.write(page * kPage, &one, 1);
    contents.read(&read, 0, 1);
    CHECK(read == one && contents.held_bytes() <= 4 * kPage);
  }
  contents.read(&read, kPage, 1);
  CHECK(read == std::byte{0});
}

TEST(a_released_handle_is_charged_until_it_is_unmapped) {
  Ledger ledger = new_ledger(2 * kGranule);
  DeviceMemory memory(ledger);
  const Address start = memory.reserve(8 * kGranule, 0);
  for (const Address at : {start, start + kGranule}) {
    const auto handle = memory.create(0, kGranule);
    memory.map(at, kGranule, handle);
    memory.release(handle);
  }
  CHECK(fails_with(kOutOfMemory, [&] { memory.create(0, kGranule); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.unreserve(start, 8 * kGranule); }));
  memory.unmap(start, 2 * kGranule);
  CHECK(ledger.used_bytes(0) == 0);
  memory.unreserve(start, 8 * kGranule);
}

TEST(a_mapping_needs_access_rights_and_loses_them_when_unmapped) {
  using Access = DeviceMemory::Access;
  Ledger ledger = new_ledger(kGiB);
  DeviceMemory memory(ledger);
  const Address range = memory.reserve(4 * kGranule, 0);
  const auto handle = memory.create(DeviceMemory::kOnHost, 2 * kGranule);
  std::vector<std::byte> host(16);
  const auto read = [&] { memory.copy(address(host), range, host.size()); };
  const auto write = [&] { memory.copy(range, address(host), host.size()); };
  for (int round = 0; round < 2; ++round) {
    memory.map(range, 2 * kGranule, handle);
    CHECK(fails_with(kInvalidValue, read));
    CHECK(fails_with(kInvalidValue, [&] { memory.set_access(range, kGranule, 0, Access::kRead); }));
    CHECK(fails_with(kInvalidValue,
                     [&] { memory.set_access(range, 4 * kGranule, 0, Access::kRead); }));
    memory.set_access(range, 2 * kGranule, 0, Access::kRead);
    read();
    CHECK(fails_with(kInvalidValue, write));
    memory.set_access(range, 2 * kGranule, 0, Access::kReadWrite);
    write();
    memory.unmap(range, 2 * kGranule);
  }
  CHECK(ledger.used_bytes(0) == 0);
}

TEST(shared_memory_lasts_until_its_last_handle_and_descriptor_are_gone) {
  const int file = memfd_create("ledger", 0);
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  const Ledger watcher(path, kGiB);
  int descriptor = -1;
  {
    Ledger ledger(path, kGiB);
    DeviceMemory giver(ledger);
    CHECK(fails_with(kInvalidValue, [&] { giver.export_descriptor(giver.create(0, kGranule)); }));
    descriptor = giver.export_descriptor(giver.create(0, 3 * kGranule, true));
    CHECK(watcher.used_bytes(0) == 4 * kGranule);
  }
  CHECK(watcher.used_bytes(0) == 3 * kGranule);
  Ledger ledger(path, kGiB);
  DeviceMemory taker(ledger);
  CHECK(fails_with(kInvalidValue, [&] { taker.import_descriptor(STDIN_FILENO); }));
  CHECK(fails_with(kInvalidValue, [&] { taker.import_descriptor(file); }));
  const auto first = taker.import_descriptor(descriptor);
  const auto second = taker.import_descriptor(descriptor);
  close(descriptor);
  taker.release(first);
  CHECK(watcher.used_bytes(0) == 3 * kGranule && ledger.used_bytes(0) == 3 * kGranule);
  taker.release(second);
  CHECK(watcher.used_bytes(0) == 0);
  close(file);
}

TEST(misuse_fails_and_changes_nothing) {
  Ledger ledger = new_ledger(kGiB);
  DeviceMemory memory(ledger);
  const Address block = memory.allocate(0, 100);
  const Address range = memory.reserve(2 * kGranule, 0);
  const auto handle = memory.create(0, 2 * kGranule);
  std::vector<std::byte> host(200);
  CHECK(fails_with(kOutOfMemory, [&] { memory.allocate(0, ~std::size_t{0}); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.free(block + 1); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.free(range); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.unmap(block, 100); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.copy(block, address(host), 101); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.copy(address(host), range, 1); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.create(0, 4096); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.release(handle + 1); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.map(range + kGranule, 2 * kGranule, handle); }));
  memory.map(range, 2 * kGranule, handle);
  CHECK(fails_with(kInvalidValue, [&] { memory.map(range, kGranule, handle); }));
  CHECK(fails_with(kInvalidValue, [&] { memory.unmap(range, kGranule); }));
  CHECK(ledger.used_bytes(0) == 100 + 2 * kGranule);
}
