// The order in which one step turns to savings: split, plan, plan leaner, leave the device and
// wait.
#pragma once

#include <cstdint>

namespace vramgov {

enum class Move : std::uint8_t {
  kRun,      // try the step, on the terms below
  kPlan,     // follow the best plan for the room there is now
  kTighten,  // tell the planner that its plan has failed
  kLeave,    // move off the device all that can go
  kRefuse,   // raise the controller's refusal
};

enum class Planned : std::uint8_t {
  kNothing,  // no survey has fitted
  kNoFit,
  kSame,  // as the step has just run under
  kOther,
};

// Each call reports how the last move went, and gives the next. Pure.
class Escalation {
 public:
  Escalation(bool may_save, bool trains) : may_save_(may_save), trains_(trains) {}

  // `wants_plan` if savings are in use already, or the least memory is asked for.
  Move begin(bool wants_plan);
  // With `is_refused`, waiting would not help.
  Move fell_short(bool is_refused);
  Move planned(Planned result);
  static Move tightened(bool has_leaner);
  Move left();

  // A survey is slow, so there is one until the step has waited for memory.
  bool claim_survey();
  // Whether a run gives up when no split fits, instead of waiting or refusing.
  bool reports_shortage() const { return can_save_; }
  // Whether it gives up when a wait ends, since there may be a better plan then.
  bool reports_relief() const;

 private:
  Move run(bool can_save);
  bool is_last_resort() const { return !can_save_ && may_save_ && trains_; }

  bool may_save_;
  bool trains_;
  bool can_save_ = false;
  bool has_surveyed_ = false;
  bool has_planner_ = false;
  bool is_short_ = false;  // and no other plan has been found yet
  bool is_refused_ = false;
  int last_resorts_ = 0;
};

}  // namespace vramgov
