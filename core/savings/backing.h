// Where the lower tier's memory comes from: RAM or files.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "cuda/gpu_host.h"
#include "cuda/pinning.h"

namespace vramgov::transfer {

// Sizes are multiples of the page size. `gpu` is the one that will copy there. Not thread-safe.
class Backing {
 public:
  virtual ~Backing() = default;

  // How much more there is, if the process first frees `own_bytes` of its RAM.
  virtual Bytes available_bytes(Bytes own_bytes) = 0;
  // Null if it is refused.
  virtual std::byte* map(Bytes size_bytes, int gpu) = 0;
  virtual void unmap(std::byte* start, Bytes size_bytes) noexcept = 0;
  virtual Bytes pinned_bytes() const { return 0; }
  virtual void end_step() {}
};

// A file without a name for each mapping, in `folder` or else a temporary one.
class FileBacking final : public Backing {
 public:
  explicit FileBacking(std::string folder) : folder_(std::move(folder)) {}

  Bytes available_bytes(Bytes own_bytes) override;
  std::byte* map(Bytes size_bytes, int gpu) override;
  void unmap(std::byte* start, Bytes size_bytes) noexcept override;

 private:
  std::string folder_;
};

// Pinned for as long as the driver allows, and pageable beyond that. Nothing tells the driver's
// limit but a refusal. torch needs pinned memory too, even for `item()`, so some is then unpinned.
class RamBacking final : public Backing {
 public:
  explicit RamBacking(std::unique_ptr<Pinning> pinning) : pinning_(std::move(pinning)) {}

  Bytes available_bytes(Bytes own_bytes) override;
  std::byte* map(Bytes size_bytes, int gpu) override;
  void unmap(std::byte* start, Bytes size_bytes) noexcept override;
  Bytes pinned_bytes() const override { return pinned_bytes_; }
  // Tries whether some more could be pinned, since the last request may have fitted exactly.
  void end_step() override;

 private:
  struct Pinned {
    Bytes size_bytes;
    int gpu;
  };

  bool pin(std::byte* start, Bytes size_bytes, int gpu);
  void unpin(std::byte* start) noexcept;
  void leave_room_to_pin();

  GpuHost host_;
  std::unique_ptr<Pinning> pinning_;
  std::map<std::byte*, Pinned> pinned_;
  Bytes mapped_bytes_ = 0;
  Bytes pinned_bytes_ = 0;
  Bytes most_pinned_bytes_ = kUnlimited;
  Bytes probed_bytes_ = 0;  // what was pinned at the last trial
};

}  // namespace vramgov::transfer
