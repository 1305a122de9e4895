#include "memory/device.h"

#include <algorithm>

namespace vramgov {

Device::Ticket Device::limit(const Allowance& allowance) {
  const std::lock_guard guard(changing_);
  Limits limits = limits_;
  limits[++last_ticket_] = completed(allowance);
  apply(bound_, limits);
  return last_ticket_;
}

void Device::lift(Ticket ticket) {
  const std::lock_guard guard(changing_);
  Limits limits = limits_;
  if (limits.erase(ticket) > 0) apply(bound_, limits);
}

void Device::bound(const Allowance& allowance) {
  const std::lock_guard guard(changing_);
  apply(allowance, limits_);
}

// Changes nothing if it throws.
void Device::apply(const std::optional<Allowance>& bound, const Limits& limits) {
  Allowance next = limits.empty() ? bound.value_or(Allowance{}) : limits.rbegin()->second;
  if (bound) {
    next.budget_bytes = std::min(next.budget_bytes, bound->budget_bytes);
    next.spill_bytes = std::min(next.spill_bytes, bound->spill_bytes);
    if (next.spill_folder.empty()) next.spill_folder = bound->spill_folder;
  }
  heap().set_allowance(next);
  const bool is_bound = bound && bound->budget_bytes == next.budget_bytes;
  heap().limit_notice().set_allowance(is_bound ? LimitSource::kRun : LimitSource::kLimit,
                                      next.budget_bytes);
  budget_bytes_ = next.budget_bytes;
  spill_bytes_ = next.spill_bytes;
  bound_ = bound;
  limits_ = limits;
}

Supply Device::supply() {
  heap().note_use();
  Supply supply = sampler().supply();
  supply.reservation_bytes = heap().reservation_bytes();
  supply.budget_bytes = budget_bytes_;
  supply.spill_bytes = spill_bytes_;
  return supply;
}

}  // namespace vramgov
