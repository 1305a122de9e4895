// Greedy: relieve the worst moment at the best price until all fit, then undo what is not needed.
#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "savings/problem.h"

namespace vramgov::plan {
namespace {

// With few knobs, one coarse choice matters, and there is time to question each.
constexpr std::size_t kMostKnobsToQuestion = 24;

class Search {
 public:
  explicit Search(const Problem& problem) : problem_(&problem), bytes_(problem.base_bytes) {
    for (const Knob& knob : problem.knobs) {
      const auto cheapest = std::ranges::min_element(knob.options, {}, &Option::seconds);
      choices_.push_back(cheapest - knob.options.begin());
      change(knob, {}, *cheapest);
      best_rates_.push_back(best_rate(knob, *cheapest));
    }
  }

  const Choices& choices() const { return choices_; }
  Bytes peak_bytes() const { return std::ranges::max(bytes_); }
  double seconds() const { return seconds_; }

  void set(int at, int option) {
    const Knob& knob = problem_->knobs[at];
    change(knob, knob.options[choices_[at]], knob.options[option]);
    choices_[at] = option;
    best_rates_[at] = best_rate(knob, knob.options[option]);
  }

  // Each move costs time, so it ends. The knob `fixed` stays.
  bool tighten(int fixed = -1) {
    while (true) {
      const int moment = std::ranges::max_element(bytes_) - bytes_.begin();
      const Bytes excess = bytes_[moment] - problem_->budget_bytes;
      if (excess <= 0) return lower_bytes_ <= problem_->lower_budget_bytes;
      count_excesses();
      std::pair best(-1, -1);
      double best_gain = 0;
      double best_cost = 1;
      const double most_moments = excesses_.back();
      for (int at = 0; at < std::ssize(choices_); ++at) {
        if (best_rates_[at] * most_moments * best_cost <= best_gain) continue;
        const Knob& knob = problem_->knobs[at];
        const Option& now = knob.options[choices_[at]];
        const Bytes now_bytes = bytes_at(knob, now, moment);
        if (at == fixed || now_bytes == 0) continue;
        for (int option = 0; option < std::ssize(knob.options); ++option) {
          const Option& other = knob.options[option];
          const double cost = other.seconds - now.seconds;
          if (cost <= 0) continue;
          const double relief = std::min(now_bytes - bytes_at(knob, other, moment), excess);
          if (relief <= 0) continue;
          const double gain = relief * moments_relieved(knob, now, other);
          if (gain * best_cost <= best_gain * cost || !has_lower_room(now, other)) continue;
          best = {at, option};
          best_gain = gain;
          best_cost = cost;
        }
      }
      if (best.first < 0) return false;
      set(best.first, best.second);
    }
  }

  bool go_leanest() {
    for (int at = 0; at < std::ssize(choices_); ++at) {
      set(at, std::ssize(problem_->knobs[at].options) - 1);
    }
    return peak_bytes() <= problem_->budget_bytes;
  }

  // False if host memory is still too full.
  bool loosen() {
    std::vector<int> order(choices_.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](int at) { return chosen(at).seconds; });
    for (const int at : order) {
      const Knob& knob = problem_->knobs[at];
      for (int option = 0; option < std::ssize(knob.options); ++option) {
        const Option& other = knob.options[option];
        if (other.seconds < chosen(at).seconds && would_fit(knob, chosen(at), other)) {
          set(at, option);
        }
      }
    }
    return lower_bytes_ <= problem_->lower_budget_bytes;
  }

 private:
  struct Stretch {
    std::span<Bytes> bytes;
    Bytes more;
  };

  const Option& chosen(int at) const { return problem_->knobs[at].options[choices_[at]]; }

  // The most bytes for a second that any move of the knob frees at any moment.
  static double best_rate(const Knob& knob, const Option& from) {
    double rate = 0;
    for (const Option& to : knob.options) {
      if (to.seconds <= from.seconds) continue;
      const Bytes relief =
          std::max({from.before - to.before, from.forward - to.forward, from.between - to.between,
                    from.backward - to.backward, from.after - to.after,
                    from.after + from.update - to.after - to.update});
      rate = std::max(rate, relief / (to.seconds - from.seconds));
    }
    return rate;
  }

  Bytes bytes_at(const Knob& knob, const Option& option, int moment) const {
    const int back = problem_->backward_moment(knob.place);
    if (moment <= knob.place) return moment < knob.place ? option.before : option.forward;
    if (moment <= back) return moment < back ? option.between : option.backward;
    return option.after + (moment + 1 == std::ssize(bytes_) ? option.update : 0);
  }

  void count_excesses() {
    excesses_.resize(bytes_.size() + 1);
    for (std::size_t moment = 0; moment < bytes_.size(); ++moment) {
      excesses_[moment + 1] = excesses_[moment] + (bytes_[moment] > problem_->budget_bytes);
    }
  }

  // Of those over the budget. What helps only its own pass would have to be bought for each.
  int moments_relieved(const Knob& knob, const Option& from, const Option& to) const {
    const int back = problem_->backward_moment(knob.place);
    const int before = to.before < from.before ? excesses_[knob.place] : 0;
    const int between = to.between < from.between ? excesses_[back] - excesses_[knob.place] : 0;
    const int after = to.after < from.after ? excesses_.back() - excesses_[back] : 0;
    return std::max(before + between + after, 1);
  }

  std::array<Stretch, 6> stretches(const Knob& knob, const Option& from, const Option& to) {
    const int back = problem_->backward_moment(knob.place);
    const std::span all(bytes_);
    return {{{all.first(knob.place), to.before - from.before},
             {all.subspan(knob.place, 1), to.forward - from.forward},
             {all.subspan(knob.place + 1, back - knob.place - 1), to.between - from.between},
             {all.subspan(back, 1), to.backward - from.backward},
             {all.subspan(back + 1, knob.place), to.after - from.after},
             {all.last(1), to.after + to.update - from.after - from.update}}};
  }

  void change(const Knob& knob, const Option& from, const Option& to) {
    for (const auto& [stretch, more] : stretches(knob, from, to)) {
      for (Bytes& bytes : more == 0 ? std::span<Bytes>() : stretch) bytes += more;
    }
    seconds_ += to.seconds - from.seconds;
    lower_bytes_ += to.lower - from.lower;
  }

  bool has_lower_room(const Option& from, const Option& to) const {
    return to.lower <= from.lower ||
           lower_bytes_ + to.lower - from.lower <= problem_->lower_budget_bytes;
  }

  bool would_fit(const Knob& knob, const Option& from, const Option& to) {
    return has_lower_room(from, to) &&
           std::ranges::all_of(stretches(knob, from, to), [&](const Stretch& one) {
             return one.more <= 0 || one.bytes.empty() ||
                    std::ranges::max(one.bytes) + one.more <= problem_->budget_bytes;
           });
  }

  const Problem* problem_;
  std::vector<Bytes> bytes_;        // at each moment
  std::vector<int> excesses_;       // how many moments before each are over the budget
  std::vector<double> best_rates_;  // of each knob, so that most need no look
  Choices choices_;
  Bytes lower_bytes_ = 0;
  double seconds_ = 0;
};

// Forces each other option of each knob in turn, and repairs the rest.
bool improve(const Problem& problem, Search& best) {
  bool improved = false;
  for (int at = 0; at < std::ssize(problem.knobs); ++at) {
    for (int option = 0; option < std::ssize(problem.knobs[at].options); ++option) {
      for (Search other : {best, Search(problem)}) {
        other.set(at, option);
        if (other.tighten(at) && other.loosen() && other.seconds() < 0.9999 * best.seconds()) {
          best = other;
          improved = true;
        }
      }
    }
  }
  return improved;
}

// A byte in host memory frees at most one on the device.
bool is_hopeless(const Problem& problem) {
  Problem relaxed = problem;
  for (Knob& knob : relaxed.knobs) {
    Option least = knob.options.front();
    for (const Option& option : knob.options) {
      for (const auto part : {&Option::before, &Option::forward, &Option::between,
                              &Option::backward, &Option::after}) {
        least.*part = std::min(least.*part, option.*part + option.lower);
      }
      least.update = std::min(least.update, option.update);
    }
    knob.options = {least};
  }
  return Search(relaxed).peak_bytes() - problem.lower_budget_bytes > problem.budget_bytes;
}

// Cheap offloading can fill host memory before the tensors that have no other way get there. So
// a byte in it gets a price, which rises until the choices fit, and the largest may go first.
std::optional<Choices> solve_with_scarce_lower_tier(const Problem& problem) {
  constexpr std::array kSecondsPerByte = {1e-10, 3e-9, 1e-5};
  const std::size_t most_firsts =
      problem.knobs.size() <= kMostKnobsToQuestion ? problem.knobs.size() : 3;
  if (is_hopeless(problem)) return std::nullopt;
  const auto lower_bytes = [&](int at) { return problem.knobs[at].options.back().lower; };
  std::vector<int> firsts(problem.knobs.size());
  std::iota(firsts.begin(), firsts.end(), 0);
  std::erase_if(firsts, [&](int at) { return lower_bytes(at) > problem.lower_budget_bytes; });
  std::ranges::stable_sort(firsts, std::greater{}, lower_bytes);
  firsts.resize(std::min(firsts.size(), most_firsts));
  firsts.insert(firsts.begin(), -1);
  for (const double price : kSecondsPerByte) {
    Problem priced = problem;
    for (Knob& knob : priced.knobs) {
      for (Option& option : knob.options) option.seconds += price * option.lower;
    }
    for (const int first : firsts) {
      Search search(priced);
      if (first >= 0) search.set(first, std::ssize(priced.knobs[first].options) - 1);
      if (search.tighten()) return search.choices();
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Choices> solve(const Problem& problem) {
  Search search(problem);
  Search leanest = search;
  if (!leanest.go_leanest()) return std::nullopt;
  if (!search.tighten()) search = leanest;
  if (!search.loosen()) {
    const std::optional<Choices> choices = solve_with_scarce_lower_tier(problem);
    if (!choices) return std::nullopt;
    for (int at = 0; at < std::ssize(*choices); ++at) search.set(at, (*choices)[at]);
    search.loosen();
  }
  while (problem.knobs.size() <= kMostKnobsToQuestion && search.seconds() > 0 &&
         improve(problem, search)) {
  }
  return search.choices();
}

}  // namespace vramgov::plan
