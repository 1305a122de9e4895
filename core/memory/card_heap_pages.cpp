// The pages of torch's expandable segments.
#include <algorithm>

#include "memory/card_heap.h"

namespace vramgov {

std::optional<PageHandle> CardHeap::create(Bytes size_bytes, const Take& take) noexcept try {
  note_use();
  const std::lock_guard guard(mutex_);
  Room room = measure_room(size_bytes);
  const bool fits = size_bytes <= room.on_card_bytes;
  std::optional<Page> page = fits ? pool_.take_one(size_bytes) : std::nullopt;
  if (!page) {
    if (const auto handle = from_driver(size_bytes, take, room)) {
      direct_pages_[*handle] = {size_bytes};
      return conclude(handle, size_bytes, room);
    }
  }
  // On a full card, a neighbour would take the old pages before the new ones are made.
  if (!page && fits && size_bytes <= pool_.idle_bytes() && size_bytes <= sense_().card_free_bytes) {
    page = pool_.recut(size_bytes);
  }
  if (!page) page = create_on_host(size_bytes, room);
  if (!page && may_overflow()) {
    room = measure_room(size_bytes, overflow_bytes_);
    page = create_on_host(size_bytes, room);
  }
  if (page) {
    loans_[page->handle] = {*page};
    count(*page, 1);
  }
  return conclude(page ? std::optional(page->handle) : std::nullopt, size_bytes, room);
} catch (const std::exception&) {
  return std::nullopt;
}

std::optional<Page> CardHeap::create_on_host(Bytes size_bytes, const Room& room) {
  const bool spills =
      size_bytes <= room.spill_bytes && can_spill(true) && !cache_goes_first(size_bytes, 0);
  return spills ? pool_.create(size_bytes, Page::kHost) : std::nullopt;
}

// Once mapped, the driver's own pages are known by address, as those from before attaching are.
bool CardHeap::note_mapped(PageHandle handle, Address start) noexcept try {
  const std::lock_guard guard(mutex_);
  if (const auto direct = direct_pages_.find(handle); direct != direct_pages_.end()) {
    if (direct->second.start != 0) return true;  // a second mapping takes no memory
    mapped_direct_pages_[start] = handle;
    direct->second.start = start;
    ledger_.place(start, direct->second.size_bytes);
    return true;
  }
  const auto loan = loans_.find(handle);
  if (loan == loans_.end()) return false;
  loan->second.start = start;  // should the rest fail, the page stays lent for good
  mapped_loans_[start] = handle;
  if (loan->second.page.origin == Page::kHost) spilled_.add(start, loan->second.page.size_bytes);
  return true;
} catch (const std::exception&) {
  return true;
}

void CardHeap::note_unmapped(Address start, Bytes size_bytes) noexcept {
  const std::lock_guard guard(mutex_);
  // Until they are released too, the sensor would take them for a neighbour's.
  Bytes unreleased_bytes = 0;
  for (auto mapped = mapped_direct_pages_.lower_bound(start);
       mapped != mapped_direct_pages_.end() && mapped->first < start + size_bytes;
       mapped = mapped_direct_pages_.erase(mapped)) {
    DirectPage& page = direct_pages_.find(mapped->second)->second;
    page.start = 0;
    unreleased_bytes += page.size_bytes;
  }
  ledger_.credit(start, size_bytes, unreleased_bytes);
  auto next = mapped_loans_.lower_bound(start);
  for (; next != mapped_loans_.end() && next->first < start + size_bytes;
       next = mapped_loans_.erase(next)) {
    spilled_.remove_at(next->first);
    const auto loan = loans_.find(next->second);
    loan->second.start = 0;
    settle(loan);
  }
  publish();
}

bool CardHeap::release(PageHandle handle) noexcept {
  const std::lock_guard guard(mutex_);
  if (const auto direct = direct_pages_.extract(handle)) {
    const auto [size_bytes, start] = direct.mapped();
    driver_.release(handle);
    if (start == 0) ledger_.cancel(size_bytes);
    mapped_direct_pages_.erase(start);
    return true;
  }
  const auto loan = loans_.find(handle);
  if (loan == loans_.end()) return false;
  loan->second.released = true;
  settle(loan);
  return true;
}

void CardHeap::settle(Loans::iterator loan) noexcept {
  if (!loan->second.released || loan->second.start != 0) return;
  count(loan->second.page, -1);
  pool_.give_back(loan->second.page);
  loans_.erase(loan);
}

void CardHeap::count(const Page& page, int sign) noexcept {
  const bool spilled = page.origin == Page::kHost;
  ledger_.serve(spilled ? 0 : sign * page.size_bytes, spilled ? sign * page.size_bytes : 0);
}

}  // namespace vramgov
