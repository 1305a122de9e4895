// Appends to a journal without ever waiting for the disk.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "journal/record.h"
#include "journal/track_files.h"

namespace vramgov::journal {

// A float that a device is yet to write. Until then it holds this NaN, which no sum gives.
inline constexpr std::uint32_t kNotYetWritten = 0x7FD5AA55;

std::string stopped_by(const std::string& cause);

// A thread of its own writes each record within 20 ms. While the disk does not answer,
// records queue up to a bound, and later ones are counted and dropped. If writing fails, the
// journal stops for good. A track that is deleted is made again. Thread-safe; in a forked child it
// does nothing.
class Writer {
 public:
  static constexpr std::size_t kMostQueued = 1 << 15;

  // Takes the track `name`, or `name`-2 and so on if that has a live writer, and begins with a
  // `start` record. Throws InvalidInput if the folder cannot be used, unless its disk is full.
  Writer(const Path& run_dir, const std::string& name, const Fields& identity,
         Bytes most_bytes = kTrackBytes);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() { close(); }

  // With `late_loss`, the step and what follows it are held back until that has been written. It
  // is read only until `close`, and while `late_steps` counts it.
  void add(const Step& step, std::uint32_t* late_loss = nullptr);
  void add(std::string_view kind, const Fields& fields, double time = wall_seconds());
  std::size_t late_steps() const;

  // Each waits briefly for the queued records to be written.
  void flush();
  void close();

  // Why the journal has stopped. Only the first call returns it.
  std::optional<std::string> take_failure();

 private:
  struct State;

  std::shared_ptr<State> state_;  // which the thread keeps, if a disk never lets go of it
};

}  // namespace vramgov::journal
