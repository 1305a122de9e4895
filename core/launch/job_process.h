// A process of a job that `vramgov run` has started.
#pragma once

#include <string>

#include "launch/job_status.h"
#include "memory/device.h"

namespace vramgov {

class JobProcess {
 public:
  // Never destroyed, since heaps report to it until the process is gone.
  static JobProcess& join(const std::string& limits) { return *new JobProcess(limits); }

  bool is_on_cpu() const { return limits_.devices.front() == "cpu"; }
  // Puts the device under the job's limits, if they cover it. The first process that
  // then uses it takes over what is held there for the job.
  void apply_limits(Device& device);
  // Makes the job fail, whatever its status.
  void note_failure() { ++status_->failures; }
  // For `run` to print at its end.
  void post_oom_report(const std::string& text, const std::string& json) {
    status_->post_oom_report({text, json});
  }

 private:
  explicit JobProcess(const std::string& limits);

  JobLimits limits_;
  JobStatus own_status_{};  // if `run` is gone
  JobStatus* status_ = &own_status_;
};

}  // namespace vramgov
