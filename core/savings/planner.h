#pragma once

#include <optional>

#include "savings/costs.h"

namespace vramgov::plan {

enum class Aim {
  kFit,      // the fastest plan that fits the room
  kThrifty,  // the leanest that adds at most a third to the time, or else the fastest that fits
  kLeast,
};

// Decides between steps which savings to use. Pure.
class Planner {
 public:
  explicit Planner(Profile profile) : profile_(std::move(profile)) {}

  // If nothing fits, the leanest plan, which says so.
  Plan plan(const Situation& situation, Aim aim) const;
  // The same, but the last plan stays while little has changed, since a change moves tensors.
  Plan follow(const Situation& situation, Aim aim);
  // Whether the leanest plan would be leaner with more host memory.
  bool lacks_lower_room(const Situation& situation) const;
  // What each call could do with its activations.
  std::vector<std::vector<Keeping>> keeping_options() const;
  // The last plan ran out of memory, so later ones leave more free. False if it was the leanest.
  bool failed();

 private:
  Bytes budget_for(const Situation& situation) const;
  std::optional<Plan> fastest(const Situation& situation, Bytes budget_bytes) const;
  Plan plan_with_options(const Situation& situation, Aim aim) const;
  Plan leanest(const Situation& situation) const;
  Plan thriftiest(Situation situation, Plan best) const;

  Profile profile_;
  double caution_ = 0;
  struct Last {
    Situation situation;
    Aim aim;
    Plan plan;
    bool has_failed = false;
  };
  std::optional<Last> last_;
};

// Whether its micro-batches fetch the weights so often that the whole batch, with each block run in
// tiles of rows, is worth profiling.
bool might_gain_from_tiles(const Plan& plan);
bool is_faster(const Plan& plan, const Plan& other);

// The optimizer's temporaries, in tensors of its parameters' size, and those that it is stepped on.
inline constexpr int kTemporaryTensors = 5;
// How many bytes of parameters to step at once, with so much free and so many tensors of state.
Bytes slice_bytes(Bytes free_bytes, int state_tensors, Bytes window_bytes);
// What that takes, if the largest parameter that cannot be cut has this size.
Bytes least_step_bytes(Bytes whole_bytes, int state_tensors);

}  // namespace vramgov::plan
