#include "launch/member.h"

#include <algorithm>
#include <cstdio>

#include "launch/holder.h"
#include "os/shared_page.h"

namespace vramgov {

Member::Member(const std::string& terms) : terms_(Terms::from_text(terms)) {
  if (const auto page = SharedPage::open(terms_.board_path, terms_.name, sizeof(JobStatus))) {
    board_ = static_cast<JobStatus*>(page->data());
  }
  ++board_->members;
}

void Member::enlist(Device& device) {
  const auto listed = std::ranges::find(terms_.devices, device.identity());
  if (listed == terms_.devices.end() && !terms_.any_card) return;
  device.heap().report_to(listed != terms_.devices.end()
                              ? board_->tallies.at(listed - terms_.devices.begin())
                              : board_->tallies.back());
  if (Gauge* gauge = board_->take_seat(listed - terms_.devices.begin())) {
    device.heap().show_on(*gauge);
  }
  device.bound(terms_.allowance);

  const auto with_holders = [this, &device](const auto& action) {
    try {
      action(terms_.name, device);
      action(kAnyJob, device);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "vramgov: cannot take over the memory that is held on %s. %s\n",
                   device.name().c_str(), error.what());
      note_failure();
    }
  };
  if (!is_on_cpu()) with_holders(ask_holders_to_make_way);
  device.heap().at_first_use([with_holders] { with_holders(take_from_holders); });
}

}  // namespace vramgov
