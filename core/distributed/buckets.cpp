#include "distributed/buckets.h"

#include <algorithm>
#include <map>

namespace vramgov {

Buckets::Buckets(const std::vector<GradientForm>& gradients, Bytes most_bytes, int ranks)
    : places_(gradients.size()), ranks_(ranks) {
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
  begin_round();
  begin_backward();
}

void Buckets::begin_round() {
  is_spoiled_ = is_outdated_ = false;
  sent_ = counted_ = 0;
  weight_ = 1.0 / ranks_;
}

void Buckets::spoil() {
  if (!is_spoiled_) counted_ = sent_;
  is_spoiled_ = true;
}

void Buckets::begin_second_round(int spoiled_ranks) {
  if (spoiled_ranks == ranks_) counted_ = 0;  // no rank has kept the first round's sums
  if (!is_spoiled_) weight_ = 1.0 / (ranks_ - spoiled_ranks);
  is_spoiled_ = false;
  sent_ = 0;
}

void Buckets::begin_backward() {
  has_repeats_ = false;
  has_arrived_.assign(places_.size(), false);
  missing_.clear();
  for (const Bucket& bucket : buckets_) missing_.push_back(static_cast<int>(bucket.parts.size()));
}

bool Buckets::arrived(int gradient) {
  const bool is_repeat = has_arrived_.at(gradient);
  has_arrived_[gradient] = true;
  has_repeats_ = has_repeats_ || is_repeat;
  bool is_complete = false;
  for (const int bucket : places_[gradient]) {
    is_complete = (!is_repeat && --missing_[bucket] == 0) || is_complete;
    is_outdated_ = is_outdated_ || (bucket < sent_ && !is_spoiled_);
  }
  return is_complete;
}

int Buckets::take(bool all) {
  if (sent_ == std::ssize(buckets_)) return -1;
  return all || missing_[sent_] == 0 ? sent_++ : -1;
}

double Buckets::weight(int bucket) const { return is_spoiled_ || bucket < counted_ ? 0 : weight_; }

}  // namespace vramgov
