#include "launch/job_status.h"

#include <iomanip>
#include <sstream>

#include "os/process_list.h"

namespace vramgov {
namespace {

constexpr int kBeingTaken = -1;
enum OomReportState : int { kNone, kBeingWritten, kWritten };

}  // namespace

std::string JobLimits::text() const {
  std::ostringstream out;
  out << name << ' ' << status_path << ' ' << allowance.budget_bytes << ' ' << allowance.spill_bytes
      << ' ' << std::quoted(allowance.spill_folder) << ' ' << any_card;
  for (const std::string& device : devices) out << ' ' << device;
  return out.str();
}

JobLimits JobLimits::from_text(const std::string& text) {
  JobLimits limits;
  Allowance& allowed = limits.allowance;
  std::istringstream in(text);
  in >> limits.name >> limits.status_path >> allowed.budget_bytes >> allowed.spill_bytes >>
      std::quoted(allowed.spill_folder) >> limits.any_card;
  for (std::string device; in >> device;) limits.devices.push_back(device);
  if (limits.devices.empty()) throw Error("VRAMGOV_RUN is not as `vramgov run` has set it");
  return limits;
}

void JobStatus::ProcessEntry::release() {
  gauge.show(0, 0);
  pid = 0;
}

Gauge* JobStatus::add_process(std::size_t device) {
  for (ProcessEntry& entry : processes) {
    if (int free = 0; !entry.pid.compare_exchange_strong(free, kBeingTaken)) continue;
    entry.device = device;
    entry.pid = own_pid();
    return &entry.gauge;
  }
  return nullptr;
}

void JobStatus::post_oom_report(const OomReport& report) {
  const std::string both = report.text + '\0' + report.json + '\0';
  int state = kNone;
  if (both.size() > oom_report_texts.size() ||
      !oom_report_state.compare_exchange_strong(state, kBeingWritten)) {
    return;
  }
  both.copy(oom_report_texts.data(), both.size());
  oom_report_state = kWritten;
}

std::optional<JobStatus::OomReport> JobStatus::take_oom_report() {
  if (oom_report_state != kWritten) return std::nullopt;
  OomReport report = {oom_report_texts.data(), {}};
  report.json = &oom_report_texts.at(report.text.size() + 1);
  oom_report_state = kNone;
  return report;
}

}  // namespace vramgov
