#include "distributed/buckets.h"

#include <algorithm>
#include <map>

namespace vramgov {
namespace {

constexpr int kMostSpoiledSteps = 3;

}  // namespace

Buckets::Buckets(const std::vector<GradientForm>& gradients, Bytes most_bytes)
    : places_(gradients.size()) {
  std::map<int, int> filling;  // by type
  for (int index = static_cast<int>(gradients.size()) - 1; index >= 0; --index) {
    const auto [type, row_bytes, rows] = gradients[index];
    if (row_bytes == 0) continue;
    const std::int64_t most_rows = std::max<std::int64_t>(most_bytes / row_bytes, 1);
    for (std::int64_t begin = 0; begin < rows; begin += most_rows) {
      const std::int64_t end = std::min(begin + most_rows, rows);
      const Bytes size_bytes = (end - begin) * row_bytes;
      if (!filling.contains(type) || buckets_[filling[type]].size_bytes + size_bytes > most_bytes) {
        filling[type] = static_cast<int>(buckets_.size());
        buckets_.emplace_back();
      }
      Bucket& bucket = buckets_[filling[type]];
      bucket.parts.push_back({index, begin, end, bucket.size_bytes});
      bucket.size_bytes += size_bytes;
      places_[index].push_back(filling[type]);
    }
  }
}

void Buckets::begin_round(bool is_first) {
  may_send_early_ = is_first && spoiled_steps_ < kMostSpoiledSteps;
  is_spoiled = is_listening_ = false;
  sent_ = 0;
}

void Buckets::end_round(bool was_spoiled) {
  if (may_send_early_) spoiled_steps_ = was_spoiled ? spoiled_steps_ + 1 : 0;
}

void Buckets::before_backward(bool is_safe) {
  is_spoiled = is_spoiled || sent_ > 0;
  is_listening_ = is_safe && may_send_early_ && !is_spoiled;
  missing_.clear();
  for (const Bucket& one : buckets_) missing_.push_back(static_cast<int>(one.parts.size()));
}

bool Buckets::arrived(int gradient) {
  if (!is_listening_) return false;
  bool is_complete = false;
  for (const int bucket : places_.at(gradient)) {
    is_complete = --missing_[bucket] == 0 || is_complete;
    // Reentrant checkpointing can reach a shared weight twice.
    is_spoiled = is_spoiled || bucket < sent_;
  }
  return is_complete;
}

int Buckets::take(bool all) {
  if (sent_ == std::ssize(buckets_)) return -1;
  const bool is_ready = all || (is_listening_ && !is_spoiled && missing_[sent_] == 0);
  return is_ready ? sent_++ : -1;
}

}  // namespace vramgov
