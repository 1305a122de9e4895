// Measures a model during one step, which its readings show as if all that can leave the device
// did.
#pragma once

#include <functional>
#include <vector>

#include "base/readings.h"
#include "savings/profile.h"

namespace vramgov::plan {

// It logs what happens, each time with the peak since the last time, and works out afterwards what
// the peaks would have been had things stayed. Calls must not overlap.
class Profiler {
 public:
  // `lap` reads the usage and restarts the peak.
  Profiler(std::vector<Group> groups, std::function<Usage()> lap);

  int begin_call();
  void end_call(double seconds);
  // Forgets the peak of the trial recomputation that has just run.
  void set_recompute_cost(const RecomputeCost& recompute_cost);
  // What the block call has read changes before the backward pass.
  void cannot_recompute(int call);
  // Of the last call.
  void can_remake_input(Bytes bytes);
  void tiled(Bytes saved_bytes);
  void is_checkpointed();
  void chunked(int call, const Head& head);
  // Selective recomputation allows only one backward pass.
  void retains_graph();
  void must_stay(int group);
  void looks_up(int group, Bytes rows_bytes);
  void can_narrow(int group, Bytes narrow_bytes);
  void end_forward();
  void begin_backward(int call);

  // An item is an activation's storage, or a copy of a weight that is yet to be fetched.
  int add_storage(Bytes bytes);
  int add_weight(int group, Bytes bytes);
  void is_input(int item);
  // Recomputing the last call would keep it on the device.
  void is_retained(int item);
  void saved(int item);
  void died(int item);
  void fetching(int item);
  // Whether no other operator has saved it. If so, `spent` and `mark` should follow.
  bool unpacked(int item);
  void spent(int item);
  void mark();
  void sent_gradient(int item);
  void copied(Bytes bytes, double seconds, bool is_fetch);

  Profile finish();

 private:
  void log(Timeline::What what, int which);

  std::function<Usage()> lap_;
  Bytes start_bytes_;
  Profile profile_;
  std::vector<int> saves_;  // of each item, that are yet to be unpacked
  bool is_finished_ = false;
  int backward_call_ = -1;
  Bytes fetched_bytes_ = 0;
  double fetch_seconds_ = 0;
  double copy_seconds_ = 0;
  double copy_seconds_before_call_ = 0;
};

}  // namespace vramgov::plan
