// Finding and checking committed checkpoints. Nothing here writes, so it may run beside a live run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "os/disk.h"

namespace vramgov::store {

inline constexpr const char* kFolderName = "checkpoints";
inline constexpr const char* kManifestName = "manifest";

struct Checkpoint {
  Path path;
  std::int64_t number = 0;  // which rises with each save in a folder
  Manifest manifest;        // only the step, if it cannot be read
  std::string problem;      // empty if none is known
  bool is_newer = false;    // in its format
};

std::string checkpoint_name(std::int64_t number, std::int64_t step);

// Those that lie in this very folder, newest first.
std::vector<Checkpoint> checkpoints_in(const Path& folder);

// The checkpoints in a run's folder or its `checkpoints`, newest first, or the one at `path`. It
// reads their manifests alone.
std::vector<Checkpoint> list_checkpoints(const Path& path);

// The one to resume, of a list that is newest first: the newest, unless its run was started afresh
// beside one that had come further.
std::optional<Checkpoint> preferred_checkpoint(const std::vector<Checkpoint>& all);

// Whether they are one folder, under whatever names.
bool is_same(const Checkpoint& left, const Checkpoint& right);

// Reads every byte. Returns what is wrong, or nothing.
std::string find_problem(const Checkpoint& checkpoint);

struct Choice {
  std::optional<Checkpoint> chosen;  // nothing if there are none at all
  std::vector<Checkpoint> skipped;
  std::vector<Checkpoint> passed_over;  // the last of each other run that may have been meant
};

// The preferred one of the intact checkpoints. Throws CheckpointError if none is intact, or if a
// newer format comes first.
Choice choose_checkpoint(const Path& path);

// Writes a checked copy of one of its files, atomically. It does not replace what exists.
void export_file(const Checkpoint& checkpoint, const std::string& name, const Path& to);

}  // namespace vramgov::store
