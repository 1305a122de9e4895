#include "step/escalation.h"

#include <utility>

namespace vramgov {
namespace {

constexpr int kMostPlansAfterWaits = 3;

}  // namespace

Move Escalation::begin(bool wants_plan) {
  return trains_ && wants_plan ? Move::kPlan : run(may_save_);
}

Move Escalation::fell_short(bool is_refused) {
  is_short_ = true;
  is_refused_ = is_refused;
  return trains_ ? Move::kPlan : Move::kLeave;
}

Move Escalation::planned(Planned result) {
  has_planner_ = result != Planned::kNothing;
  const bool fits = result == Planned::kSame || result == Planned::kOther;
  if (!std::exchange(is_short_, false) || result == Planned::kOther) return run(fits);
  return fits ? Move::kTighten : Move::kLeave;
}

Move Escalation::tightened(bool has_leaner) { return has_leaner ? Move::kPlan : Move::kLeave; }

Move Escalation::left() {
  is_short_ = false;
  // Not even the survey, which is the leanest try, has fitted.
  return is_refused_ && has_surveyed_ && !has_planner_ ? Move::kRefuse : run(false);
}

bool Escalation::claim_survey() { return !std::exchange(has_surveyed_, true); }

bool Escalation::reports_relief() const {
  return is_last_resort() && last_resorts_ <= kMostPlansAfterWaits;
}

Move Escalation::run(bool can_save) {
  can_save_ = can_save;
  if (is_last_resort()) {
    ++last_resorts_;
    has_surveyed_ = false;
  }
  return Move::kRun;
}

}  // namespace vramgov
