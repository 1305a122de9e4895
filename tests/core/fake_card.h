// A driver that keeps its own books, and torch's side of the hooks.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "memory/card_heap.h"

namespace vramgov {

class FakeCard final : public CardDriver {
 public:
  struct Books {
    Bytes on_card_bytes = 0;
    Bytes on_host_bytes = 0;
    Bytes most_on_card_bytes = 0;
    Bytes most_on_host_bytes = 0;
    int misuses = 0;
    int synchronisations = 0;
    std::size_t ranges = 0;
  };

  explicit FakeCard(Bytes capacity_bytes, bool host_pages = true)
      : capacity_bytes_(capacity_bytes), host_pages_(host_pages) {}

  Books books() {
    const std::lock_guard guard(mutex_);
    books_.ranges = ranges_.size() + mappings_.size();
    return books_;
  }
  // A neighbour takes whatever is free, now and later.
  void become_crowded() { crowded_ = true; }

  CardAbilities abilities() noexcept override { return {true, true}; }
  SpillAbilities spill_abilities() noexcept override { return {host_pages_, true}; }

  std::optional<PageHandle> create(Bytes size_bytes, bool on_host) noexcept override {
    const std::lock_guard guard(mutex_);
    expect(size_bytes > 0 && size_bytes % kCardGrainBytes == 0);
    if (!on_host && (crowded_ || books_.on_card_bytes + size_bytes > capacity_bytes_)) return {};
    (on_host ? books_.on_host_bytes : books_.on_card_bytes) += size_bytes;
    books_.most_on_card_bytes = std::max(books_.most_on_card_bytes, books_.on_card_bytes);
    books_.most_on_host_bytes = std::max(books_.most_on_host_bytes, books_.on_host_bytes);
    pages_[next_ += kGiB] = {size_bytes, on_host, false};
    return next_;
  }

  void release(PageHandle handle) noexcept override {
    const std::lock_guard guard(mutex_);
    const auto page = pages_.extract(handle);
    if (!expect(page && !page.mapped().mapped)) return;
    (page.mapped().on_host ? books_.on_host_bytes : books_.on_card_bytes) -=
        page.mapped().size_bytes;
  }

  Descriptor export_page(PageHandle) override { return Descriptor(); }
  PageHandle import_page(const Descriptor&) override { throw Error("no such page"); }

  std::optional<Address> take_addresses(Bytes size_bytes) noexcept override {
    const std::lock_guard guard(mutex_);
    const Address start = next_ += kGiB;
    ranges_[start] = size_bytes;
    next_ += size_bytes;
    return start;
  }

  void free_addresses(Address start, Bytes size_bytes) noexcept override {
    const std::lock_guard guard(mutex_);
    const auto range = ranges_.extract(start);
    expect(range && range.mapped() == size_bytes && !is_mapped(start, size_bytes));
  }

  bool map(Address start, Bytes size_bytes, PageHandle handle) noexcept override {
    const std::lock_guard guard(mutex_);
    const auto page = pages_.find(handle);
    if (!expect(page != pages_.end() && page->second.size_bytes == size_bytes &&
                !page->second.mapped && !is_mapped(start, size_bytes))) {
      return false;
    }
    mappings_[start] = handle;
    return page->second.mapped = true;
  }

  void unmap(Address start, Bytes size_bytes) noexcept override {
    const std::lock_guard guard(mutex_);
    const auto mapping = mappings_.extract(start);
    if (expect(mapping && pages_[mapping.mapped()].size_bytes == size_bytes)) {
      pages_[mapping.mapped()].mapped = false;
    }
  }

  std::optional<Address> pin(Bytes size_bytes) noexcept override {
    return create(size_bytes, true);
  }
  void unpin(Address start) noexcept override { release(start); }

  void synchronise() noexcept override {
    const std::lock_guard guard(mutex_);
    ++books_.synchronisations;
  }

 private:
  struct Physical {
    Bytes size_bytes = 0;
    bool on_host = false;
    bool mapped = false;
  };

  bool expect(bool holds) {
    books_.misuses += holds ? 0 : 1;
    return holds;
  }
  bool is_mapped(Address start, Bytes size_bytes) {
    auto last = mappings_.lower_bound(start + size_bytes);
    if (last == mappings_.begin()) return false;
    --last;
    return last->first + pages_[last->second].size_bytes > start;
  }

  std::mutex mutex_;
  Bytes capacity_bytes_;
  bool host_pages_;
  bool crowded_ = false;
  Books books_;
  std::uint64_t next_ = 0;
  std::map<PageHandle, Physical> pages_;
  std::map<Address, Bytes> ranges_;
  std::map<Address, PageHandle> mappings_;
};

// What torch takes: a block, or a page of an expandable segment.
struct Taken {
  static std::optional<Taken> from(CardHeap& heap, FakeCard& card, Bytes size_bytes, bool as_page) {
    const auto take = [&] { return card.create(size_bytes, false); };
    const auto ask = [&] {
      return as_page ? heap.create(size_bytes, take) : heap.allocate(size_bytes, take);
    };
    auto value = ask();
    if (!value) value = ask();  // as after emptying the cache
    if (!value) return std::nullopt;
    Taken taken{*value, size_bytes, 0};
    if (as_page) {
      taken = {card.take_addresses(size_bytes).value_or(0), size_bytes, *value};
      card.map(taken.start, size_bytes, taken.page);
      heap.note_mapped(taken.page, taken.start);
    }
    heap.note_allocated(heap.ledger().usage().reserved_bytes);
    return taken;
  }

  void give_back(CardHeap& heap, FakeCard& card) const {
    if (page == 0) {
      heap.free(start, [&] {
        card.release(start);
        return true;
      });
      return;
    }
    card.unmap(start, size_bytes);
    // The driver's own pages stay charged until they are gone, as torch's lock sees to.
    if (!heap.release(page)) card.release(page);
    heap.note_unmapped(start, size_bytes);
    card.free_addresses(start, size_bytes);
  }

  Address start;
  Bytes size_bytes;
  PageHandle page;
};

}  // namespace vramgov
