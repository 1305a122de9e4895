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

  // False if the file that it appends to has been deleted or moved.
  bool is_in_place() const { return !file_ || file_->is_in_place(); }
  // Goes on in a new file of `track`.
  void move_to(Path track);

 private:
  LogFile begin_file();
  LogFile continue_file();
  void make_room();
  void condense(std::span<const Part> parts);

  Path track_;
  Fields identity_;
  Bytes file_bytes_;
  std::optional<LogFile> file_;
};

}  // namespace vramgov::journal
