// Which gradients data-parallel ranks send together, when, and with what weight.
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

// In a round every rank sends every bucket once, in one order, and the sums replace its gradients.
//
// A rank whose backward pass fails during a round is spoiled: it sends zeros for the rest. The
// others then hold an incomplete mean. In a second round they send that mean between them, and the
// spoiled ranks add what is missing, so that no rank repeats its work for another's sake.
// Not thread-safe.
class Buckets {
 public:
  // Only a single row may be larger than `most_bytes`.
  Buckets(const std::vector<GradientForm>& gradients, Bytes most_bytes, int ranks);

  // In the order in which a backward pass usually reaches them.
  const std::vector<Bucket>& all() const { return buckets_; }

  void begin_round();
  void spoil();
  bool is_spoiled() const { return is_spoiled_; }
  void begin_second_round(int spoiled_ranks);

  // Counts the gradients that arrive from here on.
  void begin_backward();
  // A gradient has been accumulated. Says whether a bucket has become complete.
  bool arrived(int gradient);
  // Reentrant checkpointing can reach a shared weight twice, so buckets cannot be sent early.
  bool has_repeats() const { return has_repeats_; }
  // Whether a gradient has changed after it was sent.
  bool is_outdated() const { return is_outdated_; }

  // The next bucket to send, or -1. With `all` it need not be complete.
  int take(bool all);
  // What this rank multiplies a bucket by before the sum. With 0 it sends zeros.
  double weight(int bucket) const;

 private:
  std::vector<Bucket> buckets_;
  std::vector<std::vector<int>> places_;  // the buckets of each gradient
  std::vector<int> missing_;              // parts, in each bucket
  std::vector<bool> has_arrived_;
  int ranks_;
  int sent_ = 0;
  int counted_ = 0;  // buckets that are already part of the other ranks' mean
  double weight_ = 1;
  bool is_spoiled_ = false;
  bool has_repeats_ = false;
  bool is_outdated_ = false;
};

}  // namespace vramgov
