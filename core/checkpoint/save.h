// One checkpoint on its way to the disk.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "checkpoint/store.h"
#include "os/page_range.h"

namespace vramgov::store {

// The RAM that a save may use to run ahead of the disk: half of what the host has to spare, and no
// more than `spare_bytes`.
Bytes staging_bytes(Bytes spare_bytes);

struct Saved {
  Path path;
  std::string warning;  // if old ones could not be removed
};

// The caller copies the files' bytes into slabs, in order, and a thread writes those out. With the
// slabs full, the caller waits for the disk. One thread at a time may call it, and nothing else may
// use the store meanwhile. Everything throws CheckpointError. Without a commit, nothing stays.
class Save {
 public:
  // Only the names and sizes of `files` are used. It takes at least 4 MiB of RAM.
  Save(Store& store, std::int64_t step, std::vector<FileEntry> files, Bytes most_staged_bytes);
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  ~Save() { abandon(); }

  Bytes most_claim_bytes() const { return most_claim_bytes_; }
  // The place for the next bytes, which all belong to one file. They must be there before the next
  // call. It is aligned as the file's offset is.
  std::span<std::byte> claim(Bytes size_bytes);
  // Claims room for them, and copies them.
  void append(std::span<const std::byte> data);
  // Makes the files durable, and gives them with their checksums. A follower goes no further.
  std::vector<FileEntry> finish();
  // Commits the checkpoint, including the files that followers have finished.
  Saved commit(const std::vector<FileEntry>& others = {});
  void abandon() noexcept;

 private:
  struct Slab {
    std::unique_ptr<PageRange> pages;
    std::vector<std::byte> plain;  // for small saves, and where address space is rationed
    std::byte* start = nullptr;
    Bytes begin_bytes = 0;
    Bytes end_bytes = 0;
  };

  Slab new_slab() const;
  Slab next_slab();
  void pass_on(std::unique_lock<std::mutex>& lock);
  void stop_writer();
  void write_all();
  void write(std::span<const std::byte> data);
  [[noreturn]] void fail(const std::string& cause);

  Store* store_;
  std::int64_t step_;
  std::vector<FileEntry> files_;
  Path staged_;
  Bytes most_claim_bytes_;
  Bytes slab_bytes_ = 0;
  Bytes slabs_left_ = 0;
  bool is_over_ = false;
  // Used by the calling thread.
  Slab filling_;
  std::chrono::steady_clock::duration making_time_{};  // of a slab
  std::size_t claimed_files_ = 0;
  Bytes claimed_bytes_ = 0;  // of the file after those
  // Used by the writer thread.
  std::vector<NewFile> open_files_;
  Bytes written_bytes_ = 0;  // of the last of them

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Slab> full_;
  std::vector<Slab> empty_;
  std::chrono::steady_clock::duration writing_time_{};
  bool is_closing_ = false;
  std::string failure_;
  std::thread writer_;
};

}  // namespace vramgov::store
