// Packs buffers into mappings, and keeps those for the next step, since making one is slow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "memory/best_fit.h"
#include "savings/backing.h"

namespace vramgov::transfer {

struct BufferRequest {
  Bytes size_bytes = 0;
  // Only this GPU's buffers follow it in its place, so the order of its streams protects them.
  int gpu = -1;
  // Such as a weight. It would keep a larger slab from being released, so it gets its own.
  bool is_lasting = false;
};

// A slab is as large as the buffer that it was made for, so steps that repeat waste nothing.
// Smaller buffers share it later. Not thread-safe.
class SlabPool {
 public:
  explicit SlabPool(std::unique_ptr<Backing> backing) : backing_(std::move(backing)) {}
  ~SlabPool();
  SlabPool(const SlabPool&) = delete;
  SlabPool& operator=(const SlabPool&) = delete;

  Backing& backing() { return *backing_; }
  Bytes held_bytes() const { return held_bytes_; }
  Bytes stored_bytes() const { return stored_bytes_; }
  // Of the slabs that are in use, and so cannot make way for others.
  Bytes occupied_bytes() const { return occupied_bytes_; }
  bool contains(const std::byte* address) const;

  // Null if the slabs would come to more than `capacity`, which is asked only if they must grow.
  // It occupies at most `vacant_bytes` more.
  std::byte* take(const BufferRequest& request, Bytes vacant_bytes,
                  const std::function<Bytes()>& capacity);
  void give(std::byte* start) noexcept;

  // Releases the slabs that several steps have not used, or that a larger batch has filled badly.
  void end_step();
  void release_idle() {
    shrink_to(0);
    record_bytes_ = stored_bytes_;
  }
  // As far as slabs are idle.
  void shrink_to(Bytes most_bytes) noexcept;

 private:
  struct Slab {
    std::byte* start;
    Bytes size_bytes;
    int gpu;
    Bytes used_bytes = 0;
    Bytes most_used_bytes = 0;  // in this step
    std::int64_t last_step = 0;
  };
  using Slabs = std::map<Bytes, Slab>;  // by their offsets in `holes_`, which never touch

  std::byte* use(Bytes offset_bytes, Bytes size_bytes);
  Slabs::iterator slab_at(Bytes offset_bytes) {
    return std::prev(slabs_.upper_bound(offset_bytes));
  }
  void release_outgrown(Bytes size_bytes) noexcept;
  Slabs::iterator release(Slabs::iterator slab) noexcept;

  struct Buffer {
    Bytes offset_bytes;
    Bytes size_bytes;
  };

  std::unique_ptr<Backing> backing_;
  Slabs slabs_;
  std::map<int, BestFit> holes_;  // by GPU
  std::map<const std::byte*, Buffer> buffers_;
  Bytes next_offset_bytes_ = 0;
  Bytes held_bytes_ = 0;
  Bytes occupied_bytes_ = 0;
  Bytes stored_bytes_ = 0;
  Bytes record_bytes_ = 0;       // the most that has been stored
  bool has_new_record_ = false;  // in this step
  std::int64_t step_ = 0;
};

}  // namespace vramgov::transfer
