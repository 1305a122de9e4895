#include "step/step_policy.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace vramgov {
namespace {

constexpr int kMostPlansAfterWaits = 3;
// Each takes a tenth off the plan's budget, which need not lead to another plan.
constexpr int kMostTightenings = 16;
// Room that has not lasted is worth a failed attempt, if it saves this many micro-batches.
constexpr int kManyMicroBatches = 32;
constexpr int kMuchFewer = 8;

Order order_to(Action action) {
  Order order;
  order.action = action;
  return order;
}

}  // namespace

StepPolicy::StepPolicy(const Policy& policy, bool trains, bool may_save)
    : policy_(policy), trains_(trains), may_save_(may_save), plain_(policy), saving_(policy) {}

void StepPolicy::set_policy(const Policy& policy) {
  policy_ = policy;
  plain_.set_policy(policy);
  saving_.set_policy(policy);
}

void StepPolicy::forget_savings() { needs_no_savings_ = savings_run_whole_ = false; }

void StepPolicy::begin_step() {
  step_ = {};
  if (split_backoff_.is_ready() && !refusal_.empty()) {
    refusal_.clear();
    has_verdict_ = false;
  }
  split_backoff_.tick();
  trim_backoff_.tick();
}

int StepPolicy::fewest_samples() const {
  if (!refusal_.empty()) return 0;
  return std::max(policy_.min_micro_batch, lone_refusal_.empty() ? 1 : 2);
}

Order StepPolicy::next(StepReadings readings) {
  const bool was_waiting = step_.is_waiting;
  step_.has_savings = readings.has_savings;
  step_.work = {readings.work.samples * readings.work.elements_per_sample,
                readings.room.ceiling_bytes + readings.room.overhead_bytes};
  // Freeing the graphs drops the gradients, which a call with an effect cannot make again.
  step_.has_cuda_graphs =
      readings.has_cuda_graphs && !step_.has_freed_cuda_graphs && step_.effect.empty();
  step_.accumulated_bytes = step_.has_parked ? 0 : readings.accumulated_bytes;
  step_.may_expand_segments =
      readings.may_expand_segments && !step_.has_expanded_segments && step_.effect.empty();

  Order order = choose(readings);
  // Savings make tensors come and go, which fragments fixed segments.
  if (step_.may_expand_segments &&
      (order.action == Action::kPlanSavings || order.action == Action::kOffload)) {
    step_.queued = std::exchange(order.action, Action::kExpandSegments);
  }
  // An analysis may end without a verdict, as when it runs out of memory.
  if (order.action == Action::kPlanSavings && !has_verdict_ && readings.obstacle.empty() &&
      step_.last_action != Action::kAnalyse) {
    step_.queued = std::exchange(order.action, Action::kAnalyse);
  }
  if (order.action == Action::kOffload) {
    savings_run_whole_ = false;
    restart_saving_controller(trains_ ? 1 : 0);
  }
  step_.has_parked |= order.action == Action::kParkGradients;
  step_.has_freed_cuda_graphs |= order.action == Action::kFreeCudaGraphs;
  step_.has_expanded_segments |= order.action == Action::kExpandSegments;
  is_new_ &= order.action != Action::kAttempt && order.action != Action::kProfile;
  step_.prefers_device = order.prefers_device;
  step_.last_action = order.action;
  order.room_bytes = step_.trusts_room ? readings.room.on_device_bytes() : readings.room.calm_bytes;
  order.starts_wait = step_.is_waiting && !was_waiting;
  order.ends_wait = was_waiting && !step_.is_waiting;
  return order;
}

Order StepPolicy::choose(StepReadings& readings) {
  Escalation& escalation = step_.escalation;
  const Bytes allocated_bytes = readings.usage.allocated_bytes;
  if (!step_.final_reason.empty()) return last_resort(readings);
  if (step_.last_action == Action::kOffload) {
    escalation.is_short = false;
    // Not even the profile, which is the leanest attempt, has fitted.
    if (!escalation.refusal.empty() && escalation.has_profiled && !escalation.has_profile) {
      step_.final_reason = escalation.refusal;
      return last_resort(readings);
    }
    attempt_next(false);
  }
  if (step_.last_action == Action::kCollectGarbage &&
      step_.held_bytes - allocated_bytes > step_.held_bytes / 100) {
    controller().forget_shortfall();
  }
  if (const auto queued = std::exchange(step_.queued, std::nullopt)) return order_to(*queued);
  // The user's code holds the failed attempt's activations in a cycle.
  if (std::exchange(step_.has_failed, false) && allocated_bytes > step_.held_bytes) {
    return order_to(Action::kCollectGarbage);
  }
  if (step_.accumulated_bytes > 0 &&
      !fits_with_margin(batch_bytes_ + step_.accumulated_bytes, readings.room.calm_bytes)) {
    return order_to(Action::kParkGradients);
  }
  if (!std::exchange(escalation.has_begun, true)) {
    const bool wants_least = readings.smallest && !needs_no_savings_;
    const bool wants_savings = std::exchange(wants_savings_, false) || wants_least;
    if (trains_ && (readings.has_savings || (may_save_ && wants_savings))) {
      return order_to(Action::kPlanSavings);
    }
    attempt_next(may_save_);
  }
  if (needs_precaution(readings)) {
    if (step_.may_expand_segments) return order_to(Action::kExpandSegments);
    return profile_on_device(readings);
  }
  // A graph's replay allocates nothing, so no limit would stop it.
  if (step_.has_cuda_graphs && readings.usage.reserved_bytes > readings.room.now_bytes) {
    return order_to(std::exchange(step_.has_released_cache, true) ? Action::kFreeCudaGraphs
                                                                  : Action::kReleaseCache);
  }
  return size_attempt(readings);
}

Order StepPolicy::size_attempt(StepReadings& readings) {
  Escalation& escalation = step_.escalation;
  Work& work = readings.work;
  Room& room = readings.room;
  std::string& obstacle = step_.obstacle;
  obstacle = readings.obstacle.empty() ? refusal_ : readings.obstacle;
  if (obstacle.empty() && readings.has_savings && savings_run_whole_ && !policy_.max_micro_batch) {
    obstacle = "activation checkpointing and offloading are faster than micro-batches.";
  }
  work.may_split = obstacle.empty();
  work.fewest_samples = lone_refusal_.empty() ? 1 : 2;
  if (!work.may_split || !may_trim()) work.axes.clear();
  if (std::exchange(step_.begins_attempts, false)) controller().begin_step(readings.smallest);
  if (step_.trusts_room) room.calm_bytes = room.on_device_bytes();
  step_.held_bytes = readings.usage.allocated_bytes;
  step_.limit_bytes = room.now_bytes;
  step_.spilled_bytes = readings.usage.spilled_bytes;

  Decision decision;
  try {
    decision = controller().decide(work, room, step_.held_bytes, readings.now_seconds,
                                   obstacle.empty() ? lone_refusal_ : obstacle);
  } catch (const DoesNotFit& refusal) {
    if (const auto* shortage = dynamic_cast<const Shortage*>(&refusal)) step_.shortage = *shortage;
    if (!std::exchange(escalation.has_collected, true)) return order_to(Action::kCollectGarbage);
    if (escalation.may_turn_to_savings) return fall_short(refusal.what());
    step_.final_reason = refusal.what();
    return last_resort(readings);
  }

  if (decision.plan.pieces.empty()) {
    if (escalation.may_turn_to_savings) return fall_short("");
    step_.is_waiting = true;
    Order order = order_to(Action::kWait);
    order.wait_seconds = decision.wait_seconds;
    order.reason = std::move(decision.reason);
    return order;
  }
  if (std::exchange(step_.is_waiting, false)) {
    step_.trusts_room = true;
    return may_wait_for_a_better_plan() ? fall_short("") : size_attempt(readings);
  }
  if (should_start_again(work, room, std::ssize(decision.plan.pieces))) {
    return choose(readings);
  }
  Order order = order_to(Action::kAttempt);
  order.plan = std::move(decision.plan);
  return order;
}

Order StepPolicy::fall_short(const std::string& refusal) {
  step_.escalation.is_short = true;
  step_.escalation.refusal = refusal;
  return order_to(trains_ && step_.effect.empty() ? Action::kPlanSavings : Action::kOffload);
}

Order StepPolicy::last_resort(const StepReadings& readings) {
  if (step_.effect.empty()) {
    if (step_.accumulated_bytes > 0) {
      freed(true);
      return order_to(Action::kParkGradients);
    }
    if (!std::exchange(step_.has_awaited_save, true)) return order_to(Action::kAwaitSave);
    if (!std::exchange(step_.has_taken_back, true)) return order_to(Action::kTakeBackBudget);
    if (trains_ && may_save_ && readings.lacks_host_memory) {
      if (!std::exchange(is_at_floor_, true) && step_.escalation.has_profile) {
        freed(true);
        step_.escalation.has_begun = true;
        return order_to(Action::kPlanSavings);
      }
      // The leanest profile gives the host to the weights, which may leave none for activations.
      const int samples = readings.work.samples;
      if (samples <= policy_.max_micro_batch.value_or(samples) &&
          !std::exchange(step_.has_profiled_on_device, true)) {
        step_.is_waiting = false;
        return profile_on_device(readings);
      }
    }
    if (readings.may_spill && step_.shortage && step_.final_reason == step_.shortage->what() &&
        !std::exchange(step_.has_measured, true)) {
      return order_to(Action::kMeasureFloor);
    }
  }
  is_at_floor_ = false;
  Order order = order_to(Action::kRefuse);
  order.reason = step_.final_reason;
  order.needed_bytes = step_.needed_bytes;
  if (step_.shortage && order.reason == step_.shortage->what() && order.needed_bytes > 0) {
    const Shortage& last = *step_.shortage;
    order.reason =
        Shortage(last.shortfall, readings.room, policy_, last.obstacle, order.needed_bytes).what();
  }
  return order;
}

// A batch that has passed in this room passes again, although the optimizer has state by now. A
// function that was stopped before an effect gets through in its one real call.
void StepPolicy::measured(std::optional<StepFloor> floor, const Room& room) {
  const bool has_passed =
      step_.work.elements <= passed_.elements &&
      step_.work.device_bytes >= passed_.device_bytes - passed_.device_bytes / 64;
  if (floor && !may_save_ && step_.shortage) {
    floor->peak_bytes = std::max(floor->peak_bytes, step_.shortage->shortfall.needed_bytes);
  }
  const bool is_near = may_save_ && floor && !floor->is_refused(room, false);
  const bool goes_on = is_near || (floor ? has_passed : !is_repeatable_);
  if (floor && (!goes_on || (trains_ && floor->peak_bytes > room.ceiling_bytes))) {
    step_.needed_bytes = floor->budget_bytes(room);
  }
  if (goes_on) go_on_at_floor();
}

void StepPolicy::go_on_at_floor() {
  is_at_floor_ = true;
  freed(true);
  step_.escalation.has_begun = true;
  if (trains_ && may_save_) {
    step_.queued = Action::kPlanSavings;
  } else {
    attempt_next(false);
  }
}

void StepPolicy::attempt_next(bool may_turn_to_savings) {
  Escalation& escalation = step_.escalation;
  escalation.may_turn_to_savings = may_turn_to_savings;
  step_.begins_attempts = true;
  if (may_turn_to_savings) return;
  ++escalation.waits;
  escalation.has_profiled = false;
}

bool StepPolicy::may_wait_for_a_better_plan() const {
  return may_save_ && trains_ && step_.effect.empty() &&
         step_.escalation.waits <= kMostPlansAfterWaits;
}

// A first call that cannot be repeated has only the host to spill to, which may be too small. So
// where a budget or large weights make a shortage likely, it runs as the first step of `wrap` does.
bool StepPolicy::needs_precaution(const StepReadings& readings) const {
  const Room& room = readings.room;
  const bool may_be_short =
      room.budget_bytes < kUnlimited || readings.usage.allocated_bytes > room.calm_bytes / 8;
  return is_new_ && trains_ && may_save_ && readings.may_have_effect && readings.work.on_gpu &&
         may_be_short && !readings.has_savings && !policy_.max_micro_batch;
}

Order StepPolicy::profile_on_device(const StepReadings& readings) {
  step_.has_savings = true;
  step_.held_bytes = readings.usage.allocated_bytes;
  step_.spilled_bytes = readings.usage.spilled_bytes;
  Order order = order_to(Action::kProfile);
  order.prefers_device = true;
  return order;
}

void StepPolicy::restart_saving_controller(int most_samples) {
  saving_ = Controller(policy_);
  if (most_samples > 0) saving_.limit_samples(most_samples);
}

void StepPolicy::succeeded(const Plan& plan, Bytes peak_bytes, Bytes peak_spilled_bytes) {
  is_repeatable_ = step_.effect.empty();
  is_at_floor_ &= step_.has_savings || peak_spilled_bytes > 0;
  passed_ = step_.work;
  batch_bytes_ = peak_bytes - step_.accumulated_bytes;
  if (peak_spilled_bytes > step_.spilled_bytes) {
    controller().spilled(peak_bytes);
    wants_savings_ = !step_.effect.empty();
  }
  if (plan.pieces.empty() || plan.is_whole()) return;
  may_split();
  if (!plan.order.empty()) trim_backoff_.reset();
}

void StepPolicy::ran_out(const Shape& shape, const Usage& usage, const std::string& phase,
                         bool has_spare_gradients) {
  step_.has_failed = true;
  // The reason for an old refusal may have passed, and it must not end the run.
  if (!step_.is_refused && !refusal_.empty()) {
    refusal_.clear();
    has_verdict_ = false;
  }
  if (!step_.effect.empty()) {
    wants_savings_ = true;
    step_.final_reason = "This does not fit: the " + phase +
                         " ran out of memory, also with host memory to spill to, and the function "
                         "cannot be called again because " +
                         step_.effect +
                         ". Move that out of the function, or raise the budget or the host budget.";
  } else if (step_.prefers_device) {
    step_.escalation = {};
  } else if (step_.last_action == Action::kProfile) {
    planned(Planned::kNothing);
  } else if (!trains_ && has_spare_gradients) {
    step_.queued = Action::kDropGradients;
  } else if (step_.has_cuda_graphs) {
    step_.queued = Action::kFreeCudaGraphs;
  } else if (step_.may_expand_segments) {
    step_.queued = Action::kExpandSegments;
    // What only fragments have caused says nothing about the next attempt.
    const bool would_have_fitted =
        usage.refused_bytes > 0 && usage.refused_bytes <= step_.limit_bytes;
    if (!would_have_fitted) controller().failed(shape, usage, phase);
  } else {
    controller().failed(shape, usage, phase);
  }
}

void StepPolicy::optimizer_lacks(Bytes needed_bytes) {
  if (step_.may_expand_segments && step_.effect.empty()) {
    step_.queued = Action::kExpandSegments;
    if (needed_bytes <= step_.limit_bytes) return;
  }
  controller().lacks(needed_bytes, "optimizer step");
}

void StepPolicy::had_effect(const std::string& effect) {
  is_repeatable_ = false;
  step_.effect = effect;
}

bool StepPolicy::should_start_again(const Work& work, const Room& room, int micro_batches_left) {
  if (step_.trusts_room || micro_batches_left < kManyMicroBatches) return false;
  if (!fits_with_margin(controller().planned_bytes(), room.on_device_bytes())) return false;
  const int needed = std::min(controller().pieces_within(work, room.on_device_bytes()),
                              plain_.pieces_within(work, room.on_device_bytes()));
  if (needed * kMuchFewer > micro_batches_left) return false;
  step_.trusts_room = step_.begins_attempts = true;
  if (step_.has_savings && trains_ && step_.effect.empty()) step_.queued = Action::kPlanSavings;
  return true;
}

void StepPolicy::refused(const std::string& reason, int samples, bool is_trimmed) {
  if (samples == 1 && lone_refusal_.empty()) {
    lone_refusal_ = reason;
    return;
  }
  lone_refusal_.clear();
  if (is_trimmed) {
    trim_backoff_.pause();
    return;
  }
  refusal_ = reason;
  has_verdict_ = step_.is_refused = true;
  split_backoff_.pause();
  // The savings were planned for micro-batches.
  if (step_.has_savings && trains_ && step_.last_action == Action::kAttempt) {
    step_.queued = Action::kPlanSavings;
  }
}

void StepPolicy::may_split() {
  has_verdict_ = true;
  if (step_.last_action == Action::kAttempt) split_backoff_.reset();
}

bool StepPolicy::claim_profile() { return !std::exchange(step_.escalation.has_profiled, true); }

void StepPolicy::planned(Planned result) {
  Escalation& escalation = step_.escalation;
  if (result == Planned::kNeedsRealCall) {
    step_.queued = Action::kProfile;
    return;
  }
  escalation.has_profile = result != Planned::kNothing;
  const bool fits = result == Planned::kSame || result == Planned::kOther;
  needs_no_savings_ = result == Planned::kSame && !step_.has_savings;
  escalation.is_short |= std::exchange(escalation.has_tightened, false) && result == Planned::kSame;
  if (!std::exchange(escalation.is_short, false) || result == Planned::kOther) {
    attempt_next(fits);
  } else {
    step_.queued = fits ? Action::kTightenSavings : Action::kOffload;
  }
}

void StepPolicy::follows_plan(int micro_batch_samples) {
  savings_run_whole_ = micro_batch_samples == 0;
  restart_saving_controller(micro_batch_samples);
}

void StepPolicy::tightened(bool has_leaner) {
  Escalation& escalation = step_.escalation;
  escalation.has_tightened = has_leaner && ++escalation.tightenings <= kMostTightenings;
  step_.queued = escalation.has_tightened ? Action::kPlanSavings : Action::kOffload;
}

void StepPolicy::freed(bool is_more) {
  if (!is_more) return;
  step_.escalation = {};
  step_.queued.reset();
  step_.final_reason.clear();
  step_.is_waiting = false;
}

void StepPolicy::does_not_fit(const std::string& reason) { step_.final_reason = reason; }

bool StepPolicy::should_move_back(Bytes spilled_bytes, Bytes room_bytes) {
  if (spilled_bytes == 0 || room_bytes > moved_at_bytes_ + moved_at_bytes_ / 10) {
    move_backoff_.reset();
  }
  const bool is_due = spilled_bytes > 0 && move_backoff_.is_ready();
  move_backoff_.tick();
  if (is_due) {
    move_backoff_.pause();
    moved_at_bytes_ = room_bytes;
  }
  return is_due;
}

}  // namespace vramgov
