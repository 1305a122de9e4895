// Physical pages for one card: the reservation's, and those made for a single block.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "cuda/card_driver.h"

namespace vramgov {

struct Page {
  enum Origin { kReservation, kCard, kHost };

  PageHandle handle = 0;
  Bytes size_bytes = 0;
  Origin origin = kReservation;
};
using Pages = std::vector<Page>;

Bytes bytes_in(const Pages& pages);

// The driver cannot map part of a page, so the reservation has the two sizes that torch's
// expandable segments ask for. Not thread-safe, but for `card_bytes` and `taken_bytes`.
class PagePool {
 public:
  static constexpr Bytes kLargeBytes = 20 * kMiB;
  static constexpr Bytes kSmallBytes = kCardGrainBytes;

  explicit PagePool(CardDriver& driver) : driver_(driver) {}
  ~PagePool() {
    take_back();
    shrink_to(0);
  }
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  // What the reservation is meant to be. While it shrinks, pages in use keep it larger.
  Bytes target_bytes() const { return target_bytes_; }
  bool is_shrinking() const { return reservation_bytes_ - target_bytes_ >= kLargeBytes; }
  Bytes idle_bytes() const { return idle_bytes_; }
  // All our pages on the card, those being made or released included.
  Bytes card_bytes() const { return card_bytes_; }
  // The sum of all that `card_bytes` has ever grown by.
  Bytes taken_bytes() const { return taken_bytes_; }

  Bytes growth_to(Bytes size_bytes) const {
    return std::max<Bytes>(size_bytes - reservation_bytes_, 0);
  }
  // All or nothing.
  bool grow_to(Bytes size_bytes);
  void shrink_to(Bytes size_bytes) noexcept;
  // Pages that come from another process, and pages that were taken and have gone to one.
  void add(PageHandle handle, Bytes size_bytes);
  void disown(const Pages& pages) noexcept;
  // As `disown`, but their memory stays ours too.
  void lend(const Pages& pages);
  void take_back();

  // Idle pages, large ones first, that add up to at most `most_bytes`.
  Pages take_idle(Bytes most_bytes, std::size_t most_pages = -1);
  std::optional<Page> take_one(Bytes size_bytes) noexcept;
  // Releases enough idle pages, and makes one of this size in their place.
  std::optional<Page> recut(Bytes size_bytes);
  std::optional<Page> create(Bytes size_bytes, Page::Origin origin) noexcept;
  void give_back(const Page& page) noexcept;
  void give_back(const Pages& pages) noexcept;

  // One after the other. If it fails, nothing is mapped.
  bool map(Address start, const Pages& pages) noexcept;
  void unmap(Address start, const Pages& pages) noexcept;

 private:
  bool add_new(Bytes total_bytes, Bytes size_bytes, Pages& added);
  void release(const Page& page) noexcept;

  CardDriver& driver_;
  std::map<Bytes, std::vector<PageHandle>, std::greater<>> idle_;  // by size
  Pages lent_;
  Bytes target_bytes_ = 0;
  Bytes reservation_bytes_ = 0;
  Bytes idle_bytes_ = 0;
  std::atomic<Bytes> card_bytes_ = 0;
  std::atomic<Bytes> taken_bytes_ = 0;
};

}  // namespace vramgov
