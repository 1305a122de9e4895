#include "sandbox/calls/listings.h"

#include <dirent.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace vramgov::sandbox {
namespace {

// Far from the positions that file systems count up from zero, and within 31 bits.
constexpr std::int64_t kFirstPosition = 0x5a00'0000;

std::string record_of(const Entry& entry, std::int64_t next, Listings::Format format) {
  constexpr std::size_t kHeadBytes = offsetof(dirent64, d_type);
  constexpr std::size_t kAlignment = alignof(dirent64);
  const std::size_t needed = kHeadBytes + entry.name.size() + 2;
  std::string record((needed + kAlignment - 1) / kAlignment * kAlignment, '\0');
  dirent64 head{};
  head.d_ino = entry.inode;
  head.d_off = next;
  head.d_reclen = static_cast<unsigned short>(record.size());
  std::memcpy(record.data(), &head, kHeadBytes);
  const bool old = format == Listings::Format::old;
  record[old ? record.size() - 1 : kHeadBytes] = static_cast<char>(entry.type);
  record.replace(old ? kHeadBytes : kHeadBytes + 1, entry.name.size(), entry.name);
  return record;
}

}  // namespace

void Listings::Listing::put(const Entry& entry) {
  const auto [known, added] = slot_of.try_emplace(entry.name, slots.size());
  if (added) slots.emplace_back();
  slots[known->second] = entry;
}

std::optional<Listings::Batch> Listings::read(const Tree& tree, const Place& folder,
                                              std::int64_t position, std::size_t room,
                                              Format format) {
  Listing& listing = listings_[folder.node];
  if (position == 0) {
    const std::vector<Entry> entries = tree.entries(folder);
    const auto above = status_of(tree.locate(parent_of(folder.path)).host);
    std::fill(listing.slots.begin(), listing.slots.end(), std::nullopt);
    listing.put({".", folder.status.st_ino, DT_DIR});
    listing.put({"..", above.value_or(folder.status).st_ino, DT_DIR});
    for (const Entry& entry : entries) listing.put(entry);
    position = kFirstPosition;
  }
  const std::int64_t end = kFirstPosition + std::ssize(listing.slots);
  if (position < kFirstPosition || position > end) return std::nullopt;
  std::string records;
  for (; position < end; ++position) {
    const std::optional<Entry>& entry = listing.slots[position - kFirstPosition];
    if (!entry) continue;
    const std::string record = record_of(*entry, position + 1, format);
    if (records.size() + record.size() > room) break;
    records += record;
  }
  if (records.empty() && position < end) throw Failure(EINVAL);
  return Batch{std::move(records), position};
}

}  // namespace vramgov::sandbox
