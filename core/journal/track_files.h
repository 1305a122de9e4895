// One track's files, kept within a bound on disk.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "journal/folder.h"
#include "journal/json.h"

namespace vramgov::journal {

inline constexpr Bytes kTrackBytes = 64 * kMiB;

// Lines go to a new file, and to another whenever that has an eighth of the bound. The oldest files
// are then thinned into one, so the whole run stays on record with its spikes and events.
// The caller must have the track's lock. What fails throws Error. Not thread-safe.
class TrackFiles {
 public:
  // Each further file starts with a `continue` line that has `identity`.
  TrackFiles(Path track, Fields identity, Bytes most_bytes);

  // Whole lines. One that alone would fill half a file is left out.
  void append(std::string_view lines);

 private:
  LogFile begin_file();
  void make_room();
  void condense(std::span<const Part> parts);

  Path track_;
  Fields identity_;
  Bytes file_bytes_;
  std::optional<LogFile> file_;
};

}  // namespace vramgov::journal
