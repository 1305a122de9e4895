// Which gradients data-parallel ranks send together, and when.
#pragma once

#include <cstdint>
#include <vector>

#include "base/units.h"

namespace vramgov {

struct GradientForm {
  int type = 0;  // only gradients of one type share a bucket
  Bytes row_bytes = 0;
  std::int64_t rows = 1;
};

struct BucketPart {
  int gradient = 0;
  std::int64_t begin_row = 0;
  std::int64_t end_row = 0;
  Bytes offset_bytes = 0;
};

struct Bucket {
  std::vector<BucketPart> parts;
  Bytes size_bytes = 0;
};

// Every rank sends every bucket once in a round, in one order, whatever befalls it. Not
// thread-safe.
class Buckets {
 public:
  // Only a single row may be larger than `most_bytes`.
  Buckets(const std::vector<GradientForm>& gradients, Bytes most_bytes);

  // In the order in which a backward pass usually reaches them.
  const std::vector<Bucket>& all() const { return buckets_; }

  // A step's first round may send early, unless that keeps going wrong.
  void begin_round(bool is_first);
  void end_round(bool was_spoiled);

  // Before each backward pass that may be the round's last.
  void before_backward(bool is_safe);
  void stop_sending_early() { is_listening_ = false; }
  // A gradient has been accumulated. Says whether a bucket may be ready.
  bool arrived(int gradient);

  // The next bucket to send, or -1. With `all` it need not be complete.
  int take(bool all);

  // What was sent is no longer this rank's gradient, so every rank must start again.
  bool is_spoiled = false;

 private:
  std::vector<Bucket> buckets_;
  std::vector<std::vector<int>> places_;  // of each gradient
  std::vector<int> missing_;              // in each bucket
  int sent_ = 0;
  int spoiled_steps_ = 0;  // in a row
  bool may_send_early_ = false;
  bool is_listening_ = false;
};

}  // namespace vramgov
