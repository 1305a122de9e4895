// Reads a run's journal, while it is written or after its writers have died.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "journal/folder.h"
#include "journal/series.h"

namespace vramgov::journal {

// What one rank, or `vramgov run` for one device, has written over all its restarts.
struct Track {
  std::string name;
  std::optional<bool> is_running;  // unknown on a file system without locks
  bool has_ended = false;          // whether an `end` follows the last `start`

  // Whole lines; empty where there is none.
  std::string start;   // the last `start` or `continue`
  std::string step;    // the last `step`
  std::string levels;  // the last `step` or `sample`
  std::vector<std::string> events;

  std::map<std::string, std::vector<Point>> curves;
  std::int64_t all_events = 0;
  std::int64_t damaged_lines = 0;
  std::int64_t newer_lines = 0;  // of a later version of the format
};

// Limits for all tracks together.
struct Extent {
  std::size_t points = 0;         // of a curve
  std::size_t events = 0;         // of a kind
  Bytes last_bytes = kUnlimited;  // to read, from the end
};

// In the order of their names, with numbers by value. Throws InvalidInput if `run_dir` is not a
// folder that can be read; one without a journal has no tracks.
std::vector<Track> read(const Path& run_dir, const Extent& extent);

}  // namespace vramgov::journal
