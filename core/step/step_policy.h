// What the gradient engine does next: attempt the step, or apply the next remedy for a shortage.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/backoff.h"
#include "step/controller.h"

namespace vramgov {

// Smaller micro-batches need no action of their own: they are the plan of the next attempt.
enum class Action : std::uint8_t {
  kAttempt,
  kProfile,  // attempt the whole batch with all savings, and measure it
  // The remedies, in the order in which they are used.
  kReleaseCache,
  kExpandSegments,  // turn torch's expandable segments on, against fragmentation
  kFreeCudaGraphs,
  kDropGradients,  // that the last step left, for an evaluation
  kCollectGarbage,
  kAnalyse,  // find out whether the batch may be split, which the savings are planned by
  kPlanSavings,
  kTightenSavings,  // tell the planner that its plan has failed
  kOffload,         // move all that can go to host memory
  kWait,
  kParkGradients,   // move those that a framework has accumulated to host memory
  kAwaitSave,       // which holds state that the savings want off the device
  kTakeBackBudget,  // undo a change from `vramgov set`
  kMeasureFloor,    // by an attempt that may spill, and is undone
  kRefuse,
};

// Read anew before each decision.
struct StepReadings {
  Work work;
  Room room;
  Usage usage;
  double now_seconds = 0;
  std::string obstacle;   // why the batch or the options rule splitting out
  bool smallest = false;  // the user asks for the least memory
  bool has_savings = false;
  bool has_cuda_graphs = false;
  Bytes accumulated_bytes = 0;  // of a framework's earlier gradients, on the device
  bool may_expand_segments = false;
  bool may_have_effect = false;    // the function can reach something irreversible
  bool lacks_host_memory = false;  // which has held the savings back in this step
  bool may_spill = false;          // to measure the floor, or to finish at it
};

struct Order {
  Action action = Action::kAttempt;
  Plan plan;
  Bytes room_bytes = 0;  // to plan the savings for
  double wait_seconds = 0;
  std::string reason;           // for waiting or refusing
  Bytes needed_bytes = 0;       // with a refusal: a budget that works, if one is known
  bool prefers_device = false;  // of a profile: as under `wrap`, only what must leave does
  bool starts_wait = false;
  bool ends_wait = false;
};

enum class Planned : std::uint8_t {
  kNothing,  // no profile has fitted
  kNoFit,
  kSame,  // as the last attempt ran under
  kOther,
  kNeedsRealCall,  // for a profile, since the function cannot be run an extra time
};

// Serves one function on one kind of batch. A step is `begin_step`, then `next` and a report of
// how its action went, until `succeeded` or kRefuse. Pure, and not thread-safe.
class StepPolicy {
 public:
  StepPolicy(const Policy& policy, bool trains, bool may_save);

  void set_policy(const Policy& policy);
  // The model's parameters have changed.
  void forget_savings();

  void begin_step();
  Order next(StepReadings readings);

  // It sizes the micro-batches, and learns the peak of each.
  Controller& controller() { return step_.has_savings ? saving_ : plain_; }

  // Why the last order did not split the batch, if it might have wanted to.
  const std::string& obstacle() const { return step_.obstacle; }
  bool may_trim() const { return refusal_.empty() && trim_backoff_.is_ready(); }
  // In a micro-batch; 0 if the function has been refused.
  int fewest_samples() const;
  // Whether the last call of the function had no irreversible effect.
  bool is_repeatable() const { return is_repeatable_; }
  // Nothing else has fitted. As under `wrap`, steps then follow the leanest plan even if it does
  // not fit, and spill what they need beyond it.
  bool is_at_floor() const { return is_at_floor_; }

  // Reports of an attempt.
  void succeeded(const Plan& plan, Bytes peak_bytes, Bytes peak_spilled_bytes);
  void ran_out(const Shape& shape, const Usage& usage, const std::string& phase,
               bool has_spare_gradients);
  // The gradients are made, and the optimizer needs so many bytes.
  void optimizer_lacks(Bytes needed_bytes);
  // From here on the call must not be repeated.
  void had_effect(const std::string& effect);
  // A call was stopped before such an effect, and undone.
  void would_have_effect() { is_repeatable_ = false; }
  // The running attempt has this many micro-batches left. Is starting again much quicker?
  bool should_start_again(const Work& work, const Room& room, int micro_batches_left);

  // Reports of an attempt or of kAnalyse. `samples` are those of the micro-batch at fault, or 0.
  void refused(const std::string& reason, int samples, bool is_trimmed);
  void may_split();

  // Whether the savings may be profiled now. That is slow, so it is done once for each wait.
  bool claim_profile();

  // Reports of the remedies.
  void planned(Planned result);
  // The savings have a new plan, for micro-batches of this size or, with 0, for the whole batch.
  void follows_plan(int micro_batch_samples);
  void tightened(bool has_leaner);
  // Of kAwaitSave and kTakeBackBudget: whether there is more memory now.
  void freed(bool is_more);
  // Of kMeasureFloor. There is none if the attempt has failed or was stopped.
  void measured(std::optional<StepFloor> floor, const Room& room);
  // Any action has found that the step cannot fit.
  void does_not_fit(const std::string& reason);

  // After a step: whether to move what has spilled back to the device. That waits for the device,
  // so it comes ever more rarely while every step spills, until there is more room.
  bool should_move_back(Bytes spilled_bytes, Bytes room_bytes);

 private:
  // One pass through splitting, savings, offloading and waiting.
  struct Escalation {
    bool has_begun = false;
    bool may_turn_to_savings = false;
    bool is_short = false;  // and no other plan has been found yet
    bool has_profiled = false;
    bool has_profile = false;
    bool has_collected = false;
    bool has_tightened = false;  // since the last plan
    int tightenings = 0;
    int waits = 0;
    std::string refusal;  // the controller's, if waiting would not help
  };

  struct Passed {
    std::int64_t elements = -1;
    Bytes device_bytes = 0;  // the ceiling, with the context
  };

  struct Step {
    Escalation escalation;
    std::optional<Action> queued;
    Action last_action = Action::kWait;
    bool begins_attempts = true;
    bool has_savings = false;
    bool has_cuda_graphs = false;
    bool may_expand_segments = false;
    bool has_expanded_segments = false;
    bool has_released_cache = false;
    bool has_freed_cuda_graphs = false;
    bool has_parked = false;
    bool prefers_device = false;          // the last order
    bool has_profiled_on_device = false;  // as a last resort
    bool has_awaited_save = false;
    bool has_taken_back = false;
    bool has_measured = false;
    bool has_failed = false;  // since the last decision
    bool is_waiting = false;
    bool is_refused = false;   // splitting, in this step
    bool trusts_room = false;  // that is there now, though it has not lasted
    Bytes held_bytes = 0;
    Bytes limit_bytes = 0;
    Bytes accumulated_bytes = 0;
    Bytes spilled_bytes = 0;
    std::string obstacle;
    std::string effect;
    std::string final_reason;
    std::optional<Shortage> shortage;  // the controller's last
    Bytes needed_bytes = 0;
    Passed work;
  };

  Order choose(StepReadings& readings);
  Order size_attempt(StepReadings& readings);
  Order fall_short(const std::string& refusal);
  Order last_resort(const StepReadings& readings);
  void go_on_at_floor();
  void attempt_next(bool may_turn_to_savings);
  void restart_saving_controller(int most_samples);
  bool may_wait_for_a_better_plan() const;
  bool needs_precaution(const StepReadings& readings) const;
  Order profile_on_device(const StepReadings& readings);

  Policy policy_;
  bool trains_;
  bool may_save_;
  Controller plain_;
  Controller saving_;

  bool has_verdict_ = false;  // on splitting
  std::string refusal_;
  std::string lone_refusal_;  // why a micro-batch needs two samples
  Backoff split_backoff_{0, 256};
  Backoff trim_backoff_{1, 1024};

  bool is_new_ = true;  // no attempt has been ordered
  bool is_repeatable_ = true;
  bool is_at_floor_ = false;
  bool wants_savings_ = false;
  bool needs_no_savings_ = false;  // even for the least memory
  bool savings_run_whole_ = false;
  Bytes batch_bytes_ = 0;  // the last step's peak, less accumulated gradients
  Passed passed_;          // the last step that has finished
  Backoff move_backoff_{0, 256};
  Bytes moved_at_bytes_ = 0;
  Step step_;
};

}  // namespace vramgov
