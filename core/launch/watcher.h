// Journals the memory of a job under `vramgov run`, from outside it.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cuda/nvml.h"
#include "journal/writer.h"
#include "launch/job_status.h"
#include "os/host_sensor.h"

namespace vramgov {

// Each device that the job uses has a track, and the first device's has the job's events.
// Not thread-safe.
class Watcher {
 public:
  // `device_names` are in the order of the terms' devices. Throws InvalidInput.
  Watcher(journal::Path run_dir, const Terms& terms, const std::vector<std::string>& device_names,
          const std::vector<std::string>& command);

  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher() { close("The job was not started, or `run` failed.", {}); }

  // Takes the peaks since the last look off the board.
  void look(JobStatus& board);
  void note(std::string_view kind, const std::string& text, const journal::Fields& fields = {});
  // Only the first call counts.
  void close(const std::string& text, const journal::Fields& fields);
  // Why the journal has stopped. It is told once.
  std::optional<std::string> take_failure();

 private:
  struct Watched {
    std::string name;
    std::string identity;
    std::unique_ptr<journal::Writer> writer = {};
    std::optional<NvmlDevice> card = {};
    journal::Levels written = {};
    double written_time = 0;
    double looked_time = 0;
    std::int64_t refusals = 0;
  };

  void open(Watched& device);
  void look_at(std::size_t slot, JobStatus& board);
  static void write(Watched& device, const journal::Levels& levels);
  void add_neighbours(const Watched& device, const std::set<int>& pids, journal::Levels& levels);

  journal::Path run_dir_;
  std::string program_;
  Bytes budget_bytes_;
  std::deque<Watched> devices_;
  HostSensor host_;
  std::optional<std::string> failure_;
  bool has_failed_ = false;
};

}  // namespace vramgov
