// A process of a job that `vramgov run` has started.
#pragma once

#include <string>

#include "launch/job_status.h"
#include "memory/device.h"

namespace vramgov {

class Member {
 public:
  // Never destroyed, since heaps report to it until the process is gone.
  static Member& join(const std::string& terms) { return *new Member(terms); }

  bool is_on_cpu() const { return terms_.devices.front() == "cpu"; }
  // Puts the device under the job's terms, if they cover it. The first process that
  // then uses it takes over what is held there for the job.
  void enlist(Device& device);
  // Makes the job fail, whatever its status.
  void note_failure() { ++board_->failures; }
  // For `run` to print at its end.
  void leave_autopsy(const std::string& text, const std::string& json) {
    board_->leave({text, json});
  }

 private:
  explicit Member(const std::string& terms);

  Terms terms_;
  JobStatus own_board_{};  // if `run` is gone
  JobStatus* board_ = &own_board_;
};

}  // namespace vramgov
