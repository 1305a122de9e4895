// The checkpoints of one live run: who may write them, how they are committed, and which stay.
#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <string>

#include "checkpoint/catalog.h"
#include "os/file_lock.h"

namespace vramgov::store {

// Another run has the folder.
struct FolderInUse : CheckpointError {
  using CheckpointError::CheckpointError;
};

// Not thread-safe. Only the constructor and `choose` throw CheckpointError; the rest throws Error.
class Store {
 public:
  // Makes and locks the folder, and leaves what is in it as it is. `run_folder` is absolute.
  Store(const Path& run_folder, int keep, Disk& disk = Disk::real());

  // A follower's store. Another rank has made the folder, and this one adds files to its saves.
  struct Follower {};
  Store(const Path& run_folder, Follower /*tag*/, Disk& disk = Disk::real());

  // Identifies the staged save to followers. It fits a double exactly.
  std::int64_t ticket() const { return ticket_; }
  // A follower calls this before it saves.
  void follow(std::int64_t ticket);

  const Path& folder() const { return folder_; }
  Disk& disk() const { return *disk_; }

  // As `choose_checkpoint`. What it has found damaged no longer counts as kept.
  Choice choose(const Path& path);
  // A run removes only its own checkpoints. It goes on as the checkpoint's run if that is this
  // folder's last of it, and otherwise as a new branch.
  void continue_from(const Checkpoint& checkpoint);

  // Makes and locks the folder again if it has been deleted or moved, and says whether it had been.
  // It may be called during a save.
  bool renew_lock();
  void unlock() { lock_.reset(); }

  // An empty folder for the files. It throws if the disk lacks the room, or a save has not ended.
  Path stage(Bytes size_bytes);
  // The files must be flushed. Once it has returned, the checkpoint survives any crash.
  Path commit(std::int64_t step, std::vector<FileEntry> files);
  // Removes what is staged, and lets the next save begin.
  void end_save() noexcept;
  // Only after a commit.
  void prune();

 private:
  bool take_lock();
  // As far as is known without reading their files.
  std::vector<Checkpoint> intact() const;
  Path make_staged(Bytes size_bytes);
  void sweep() noexcept;

  Disk* disk_;
  Path folder_;
  std::unique_ptr<FileLock> lock_;
  bool is_follower_ = false;
  int keep_ = 0;
  std::uint64_t run_ = 0;
  std::optional<Origin> origin_;
  std::int64_t ticket_ = 0;
  Path staged_;
  std::atomic<bool> is_taken_ = false;
  std::set<Path> damaged_;
};

}  // namespace vramgov::store
