// The part of Flow that follows numbers out to Python and back in.
#include <algorithm>
#include <cmath>

#include "split/flow.h"

namespace vramgov {
namespace {

using Kind = Value::Kind;

bool near(double left, double right, double tolerance) {
  return std::abs(left - right) <= tolerance * std::abs(right);
}

// Whether `number` is `read` as people divide by it: perhaps inverted, perhaps kept above zero.
bool comes_from(double number, double read) {
  const double divisor = read == 0 ? 1 : read;
  return near(number, divisor, 1e-4) || near(1 / number, divisor, 1e-4);
}

bool same_numbers(const Operator& op, const Operator& small) {
  return op.options == small.options &&
         std::ranges::equal(op.scalars, small.scalars, [](double left, double right) {
           return left == right || (std::isnan(left) && std::isnan(right));
         });
}

}  // namespace

void Flow::escape(const Operator& op, const Operator& small, const Value& input) {
  if (input.kind == Kind::kShared && input.sites.empty()) return;
  if (op.inputs.at(0).tensor.number != Number::kBool) {
    if (op.scalars.empty() || small.scalars.empty()) return;
    escapes_.push_back({op.scalars.front(), small.scalars.front(), input});
    if (input.kind == Kind::kShared || (!input.learned && !input.countable.empty())) {
      unused_counts_.push_back(input);
    }
  } else if (input.kind == Kind::kShared) {
    side_effects_.push_back(input);
  } else if (input.kind == Kind::kCoupled && input.threshold) {
    side_effects_.push_back(input);
    side_effects_.back().culprit = index_;
    side_effects_.back().obstacle = "lets Python branch on a value of the whole batch";
  }
}

// Python can read a size without any operator.
void Flow::escape_size(const Operator& op, const Operator& small, const Value& result) {
  const TensorView& output = op.outputs.at(0);
  const TensorView& small_output = small.outputs.at(0);
  if (result.kind == Kind::kShared || output.sizes.empty() || small_output.sizes.empty()) return;
  escapes_.push_back({1.0 * output.sizes[0], 1.0 * small_output.sizes[0], result});
  escapes_.push_back({1.0 * output.elements(), 1.0 * small_output.elements(), result});
}

void Flow::account_for_numbers(const Operator& op, const Operator& small, Value& result) {
  if (!op.scalars.empty()) {
    // Whatever Python makes of a count is right if the count is the whole batch's.
    for (Value& count : unused_counts_) {
      if (count.kind == Kind::kEstimate) count.kind = Kind::kCoupled;
      side_effects_.push_back(std::move(count));
    }
    unused_counts_.clear();
  }

  const bool scales = (op.name == "mul" || op.name == "div") && op.scalars.size() == 1 &&
                      small.scalars.size() == 1 && op.options == small.options;
  if (scales) {
    const double number = op.scalars.front();
    const double small_number = small.scalars.front();
    for (const Escape& read : escapes_) {
      if (!comes_from(number, read.number) || !comes_from(small_number, read.small_number))
        continue;
      if (read.value.kind == Kind::kShared) return;
      if (result.kind == Kind::kCoupled) return;
      couple(result, "takes a Python number that depends on the batch");
      return;
    }
    const double growth = 1.0 * spaces_.front().rows / spaces_.front().small_rows;
    const double ratio = op.name == "mul" ? number / small_number : small_number / number;
    if (near(ratio, growth, 1e-12) || near(1 / ratio, growth, 1e-12)) {
      sites_[index_] = {index_, ratio > 1 ? SiteKind::kGrows : SiteKind::kShrinks};
      result.sites.insert(index_);
      return;
    }
  }
  if (!same_numbers(op, small)) couple(result, "takes a Python number that depends on the batch");
}

}  // namespace vramgov
