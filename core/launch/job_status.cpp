#include "launch/job_status.h"

#include <iomanip>
#include <sstream>

#include "os/process_list.h"

namespace vramgov {
namespace {

constexpr int kBeingTaken = -1;
enum AutopsyState : int { kNone, kBeingWritten, kWritten };

}  // namespace

std::string Terms::text() const {
  std::ostringstream out;
  out << name << ' ' << board_path << ' ' << allowance.budget_bytes << ' ' << allowance.spill_bytes
      << ' ' << std::quoted(allowance.spill_folder) << ' ' << any_card;
  for (const std::string& device : devices) out << ' ' << device;
  return out.str();
}

Terms Terms::from_text(const std::string& text) {
  Terms terms;
  Allowance& allowed = terms.allowance;
  std::istringstream in(text);
  in >> terms.name >> terms.board_path >> allowed.budget_bytes >> allowed.spill_bytes >>
      std::quoted(allowed.spill_folder) >> terms.any_card;
  for (std::string device; in >> device;) terms.devices.push_back(device);
  if (terms.devices.empty()) throw Error("VRAMGOV_RUN is not as `vramgov run` has set it");
  return terms;
}

void JobStatus::Seat::vacate() {
  gauge.show(0, 0);
  pid = 0;
}

Gauge* JobStatus::take_seat(std::size_t device) {
  for (Seat& seat : seats) {
    if (int free = 0; !seat.pid.compare_exchange_strong(free, kBeingTaken)) continue;
    seat.device = device;
    seat.pid = own_pid();
    return &seat.gauge;
  }
  return nullptr;
}

void JobStatus::leave(const Autopsy& autopsy) {
  const std::string both = autopsy.text + '\0' + autopsy.json + '\0';
  int state = kNone;
  if (both.size() > autopsy_texts.size() ||
      !autopsy_state.compare_exchange_strong(state, kBeingWritten)) {
    return;
  }
  both.copy(autopsy_texts.data(), both.size());
  autopsy_state = kWritten;
}

std::optional<JobStatus::Autopsy> JobStatus::take_autopsy() {
  if (autopsy_state != kWritten) return std::nullopt;
  Autopsy autopsy = {autopsy_texts.data(), {}};
  autopsy.json = &autopsy_texts.at(autopsy.text.size() + 1);
  autopsy_state = kNone;
  return autopsy;
}

}  // namespace vramgov
