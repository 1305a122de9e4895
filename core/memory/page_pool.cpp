#include "memory/page_pool.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/rounding.h"

namespace vramgov {

Bytes bytes_in(const Pages& pages) {
  Bytes bytes = 0;
  for (const Page& page : pages) bytes += page.size_bytes;
  return bytes;
}

bool PagePool::grow_to(Bytes size_bytes) {
  const Bytes more_bytes = growth_to(size_bytes);
  const Bytes stock_bytes = std::clamp(more_bytes / 16, 2 * kLargeBytes, 32 * kLargeBytes);
  const Bytes large_bytes = round_down(std::max<Bytes>(more_bytes - stock_bytes, 0), kLargeBytes);
  Pages added;
  const bool complete = add_new(large_bytes, kLargeBytes, added) &&
                        add_new(more_bytes - large_bytes, kSmallBytes, added);
  if (complete) {
    target_bytes_ = size_bytes;
    give_back(added);
  } else {
    disown(added);
  }
  return complete;
}

void PagePool::shrink_to(Bytes size_bytes) noexcept {
  target_bytes_ = std::clamp<Bytes>(size_bytes, 0, target_bytes_);
  for (const auto& [page_bytes, handles] : idle_) {
    while (reservation_bytes_ - page_bytes >= target_bytes_) {
      const auto page = take_one(page_bytes);
      if (!page) break;
      release(*page);
    }
  }
}

void PagePool::add(PageHandle handle, Bytes size_bytes) {
  card_bytes_ += size_bytes;
  taken_bytes_ += size_bytes;
  reservation_bytes_ += size_bytes;
  target_bytes_ += size_bytes;
  give_back(Page{handle, size_bytes, Page::kReservation});
}

void PagePool::disown(const Pages& pages) noexcept {
  for (const Page& page : pages) release(page);
  target_bytes_ = std::min(target_bytes_, reservation_bytes_);
}

void PagePool::lend(const Pages& pages) {
  lent_.insert(lent_.end(), pages.begin(), pages.end());
  card_bytes_ -= bytes_in(pages);
  reservation_bytes_ -= bytes_in(pages);
  target_bytes_ = std::min(target_bytes_, reservation_bytes_);
}

void PagePool::take_back() {
  for (const Page& page : std::exchange(lent_, {})) add(page.handle, page.size_bytes);
}

Pages PagePool::take_idle(Bytes most_bytes, std::size_t most_pages) {
  Pages taken;
  for (const auto& [size_bytes, handles] : idle_) {
    while (size_bytes <= most_bytes && taken.size() < most_pages) {
      const auto page = take_one(size_bytes);
      if (!page) break;
      taken.push_back(*page);
      most_bytes -= size_bytes;
    }
  }
  return taken;
}

std::optional<Page> PagePool::take_one(Bytes size_bytes) noexcept {
  const auto same = idle_.find(size_bytes);
  if (same == idle_.end() || same->second.empty()) return std::nullopt;
  const PageHandle handle = same->second.back();
  same->second.pop_back();
  idle_bytes_ -= size_bytes;
  return Page{handle, size_bytes, Page::kReservation};
}

std::optional<Page> PagePool::recut(Bytes size_bytes) {
  Pages old = take_idle(size_bytes);
  if (bytes_in(old) < size_bytes) {
    const Pages larger = take_idle(kUnlimited, 1);
    old.insert(old.end(), larger.begin(), larger.end());
  }
  for (const Page& page : old) release(page);
  Pages wanted;
  Pages rest;
  if (add_new(size_bytes, size_bytes, wanted)) {
    add_new(bytes_in(old) - size_bytes, kSmallBytes, rest);
  }
  target_bytes_ = std::min(target_bytes_, reservation_bytes_);
  give_back(rest);
  return wanted.empty() ? std::nullopt : std::optional(wanted.front());
}

std::optional<Page> PagePool::create(Bytes size_bytes, Page::Origin origin) noexcept {
  const Bytes on_card_bytes = origin == Page::kHost ? 0 : size_bytes;
  card_bytes_ += on_card_bytes;
  taken_bytes_ += on_card_bytes;
  const auto handle = driver_.create(size_bytes, origin == Page::kHost);
  if (!handle) {
    card_bytes_ -= on_card_bytes;
    return std::nullopt;
  }
  if (origin == Page::kReservation) reservation_bytes_ += size_bytes;
  return Page{*handle, size_bytes, origin};
}

bool PagePool::add_new(Bytes total_bytes, Bytes size_bytes, Pages& added) {
  for (Bytes done = 0; done < total_bytes; done += size_bytes) {
    const auto page = create(size_bytes, Page::kReservation);
    if (!page) return false;
    added.push_back(*page);
  }
  return true;
}

void PagePool::give_back(const Page& page) noexcept {
  if (page.origin != Page::kReservation || reservation_bytes_ - page.size_bytes >= target_bytes_) {
    release(page);
    return;
  }
  try {
    idle_[page.size_bytes].push_back(page.handle);
    idle_bytes_ += page.size_bytes;
  } catch (const std::bad_alloc&) {
    release(page);
  }
}

void PagePool::give_back(const Pages& pages) noexcept {
  for (const Page& page : pages) give_back(page);
}

void PagePool::release(const Page& page) noexcept {
  driver_.release(page.handle);
  if (page.origin != Page::kHost) card_bytes_ -= page.size_bytes;
  if (page.origin == Page::kReservation) reservation_bytes_ -= page.size_bytes;
}

bool PagePool::map(Address start, const Pages& pages) noexcept {
  Address next = start;
  for (auto page = pages.begin(); page != pages.end(); next += page->size_bytes, ++page) {
    if (driver_.map(next, page->size_bytes, page->handle)) continue;
    while (page != pages.begin()) {
      next -= (--page)->size_bytes;
      driver_.unmap(next, page->size_bytes);
    }
    return false;
  }
  return true;
}

void PagePool::unmap(Address start, const Pages& pages) noexcept {
  for (const Page& page : pages) {
    driver_.unmap(start, page.size_bytes);
    start += page.size_bytes;
  }
}

}  // namespace vramgov
