#pragma once

#include <cstdint>

namespace vramgov::store {

// When a checkpoint is due. Pure, with time passed in.
class Cadence {
 public:
  // An interval of zero means never.
  Cadence(std::int64_t every_steps, double every_seconds, double now_seconds)
      : every_steps_(every_steps), every_seconds_(every_seconds), last_seconds_(now_seconds) {}

  // Steps count from the run's start, so a resumed run saves where an unbroken one does.
  bool is_due(std::int64_t step, double now_seconds) const {
    if (step <= last_step_) return false;
    if (every_steps_ > 0) return step / every_steps_ > last_step_ / every_steps_;
    return every_seconds_ > 0 && now_seconds - last_seconds_ >= every_seconds_;
  }

  // Records that this step has been saved or loaded.
  void restart(std::int64_t step, double now_seconds) {
    last_step_ = step;
    last_seconds_ = now_seconds;
  }

 private:
  std::int64_t every_steps_;
  double every_seconds_;
  std::int64_t last_step_ = 0;
  double last_seconds_;
};

}  // namespace vramgov::store
