#include "store/store.h"

#include <chrono>
#include <random>

namespace vramgov::store {
namespace {

constexpr const char* kUnfinished = ".unfinished-";

std::uint64_t random_number() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>()(random);
}

Path unfinished_in(const Path& folder) {
  return folder / (kUnfinished + std::to_string(random_number()));
}

FileLock lock_in(Disk& disk, const Path& folder) try {
  make_folders(disk, folder);
  return FileLock(folder / "lock");
} catch (const Error& error) {
  throw CheckpointError(std::string(error.what()) + " Give a run_dir that can be written.");
}

}  // namespace

Store::Store(const Path& run_folder, int keep, Disk& disk)
    : disk_(&disk),
      folder_(run_folder / kFolderName),
      lock_(lock_in(disk, folder_)),
      keep_(keep),
      run_(random_number()) {
  if (lock_.is_held()) return;
  throw FolderInUse("Another live run is using " + run_folder.string() +
                    ". End that process or close() its governor, or give another run_dir.");
}

Choice Store::choose(const Path& path) {
  Choice choice = choose_checkpoint(path);
  for (const Checkpoint& one : choice.skipped) damaged_.insert(one.path);
  return choice;
}

Path Store::stage(Bytes size_bytes) {
  if (!lock_.is_held()) throw Error("This process does not hold the folder's lock.");
  if (is_taken_.exchange(true)) throw Error("Another save is under way.");
  try {
    return make_staged(size_bytes);
  } catch (const Error&) {
    is_taken_ = false;
    throw;
  }
}

void Store::end_save() noexcept {
  if (!staged_.empty()) sweep();
  is_taken_ = false;
}

Path Store::make_staged(Bytes size_bytes) {
  make_folders(*disk_, folder_);
  sweep();  // what a crash has left half made or half removed
  if (const Bytes free = disk_->free_bytes(folder_); free >= 0 && free < size_bytes) {
    throw Error("No space: it takes " + format_size(size_bytes) + ", and that disk has " +
                format_size(free) + " free.");
  }
  staged_ = unfinished_in(folder_);
  if (disk_->make_folder(staged_) != 0) throw system_failure("Cannot write in " + folder_.string());
  return staged_;
}

Path Store::commit(std::int64_t step, std::vector<FileEntry> files) {
  const auto now = std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
  const std::string text = Manifest{run_, step, now, std::move(files)}.text();
  NewFile manifest(*disk_, staged_ / kManifestName);
  manifest.append(std::as_bytes(std::span(text)));
  manifest.sync();
  sync_folder(*disk_, staged_);

  const std::vector<Checkpoint> all = list_checkpoints(folder_);
  Path target = folder_ / checkpoint_name(all.empty() ? 1 : all.front().number + 1, step);
  if (disk_->rename(staged_, target) != 0) throw system_failure("Cannot make " + target.string());
  staged_.clear();
  sync_folder(*disk_, folder_);
  return target;
}

void Store::sweep() noexcept try {
  for (const std::string& name : names_in(folder_)) {
    if (name.starts_with(kUnfinished)) disk_->remove_all(folder_ / name);
  }
} catch (const std::exception&) {
  return;  // the next save tries again
}

// A checkpoint loses its name first, so no crash leaves half of one that looks committed.
void Store::prune() {
  int kept = 0;
  for (const Checkpoint& one : list_checkpoints(folder_)) {
    if (!one.problem.empty() || one.manifest.run != run_) continue;
    if (kept < keep_) {
      kept += damaged_.contains(one.path) ? 0 : 1;
      continue;
    }
    const Path doomed = unfinished_in(folder_);
    const std::string what = "Cannot remove the old checkpoint " + one.path.string();
    if (disk_->rename(one.path, doomed) != 0) throw system_failure(what);
    sync_folder(*disk_, folder_);
    if (disk_->remove_all(doomed) != 0) throw system_failure(what);
  }
}

}  // namespace vramgov::store
