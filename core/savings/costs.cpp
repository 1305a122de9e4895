#include "savings/costs.h"

#include <algorithm>
#include <cmath>

#include "savings/forecast.h"
#include "step/work.h"

namespace vramgov::plan {
namespace {

constexpr Bytes kLeastWorthSaving = 64 * kKiB;
constexpr Bytes kLargestWindow = 256 * kMiB;
// On the host: for each call of a saving, and for each operator under selective recomputation.
constexpr double kCallSeconds = 100e-6;
constexpr double kOperatorSeconds = 60e-6;
constexpr double kSecondsPerTensorInAPiece = 150e-6;

// A backward pass takes about twice as long as its forward pass.
constexpr double kPasses = 3;

// How a head's logits are made. Small products add a share of the whole one's time.
constexpr int kWhole = 0;
constexpr int kEager = 1;
constexpr int kTwice = 2;
constexpr double kSmallProductsShare = 0.3;

// What a call's backward pass takes more, if it begins with a forward pass that keeps nothing.
Bytes rise_in_backward(const BlockCall& call, const BlockCall& forward) {
  return std::max<Bytes>(forward.forward_bytes + call.backward_start_bytes - call.backward_bytes,
                         0);
}

}  // namespace

Costs::Costs(const Profile& profile, const Situation& situation, int pieces, bool overlaps)
    : profile_(profile),
      situation_(situation),
      pieces_(pieces),
      scale_(situation.scale * std::ceil(1.0 * situation.samples / pieces) / situation.samples) {
  const int calls = std::ssize(profile.calls);
  // A gradient on its way to its parameter is as large whatever the batch.
  std::vector<Bytes> fixed_bytes(calls);
  for (const Group& group : profile.groups) fixed_bytes[group.call] += group.gradient_bytes;
  for (const BlockCall& call : profile.calls) {
    forward_seconds_ += call.seconds * situation.scale;
    if (overlaps) window_bytes_ = std::max(window_bytes_, scaled(call.sent_bytes));
  }
  for (const Group& group : profile.groups) {
    if (overlaps && group.is_movable) window_bytes_ = std::max(window_bytes_, group.weight_bytes);
  }
  window_bytes_ = std::min({window_bytes_, kLargestWindow, situation.room_bytes / 16});

  problem_.lower_budget_bytes = situation.lower_room_bytes;
  problem_.base_bytes.assign(2 * calls + 1, situation.other_bytes + 2 * window_bytes_);
  for (int index = 0; index < calls; ++index) {
    const BlockCall& call = profile.calls[index];
    const Bytes fixed = std::clamp<Bytes>(call.backward_bytes, 0, fixed_bytes[index]);
    problem_.base_bytes[index] += scaled(call.forward_bytes);
    problem_.base_bytes[problem_.backward_moment(index)] +=
        fixed + scaled(call.backward_bytes - fixed);
    add_keeping(index);
    add_chunking(index);
  }
  for (int index = 0; index < std::ssize(profile.groups); ++index) add_home(index);
  add_knob(Kind::kSlicing, 0, 0);
  add_option(0, {.update = std::max(situation.step_bytes, situation.slice_bytes)});
  if (situation.slice_bytes < situation.step_bytes) {
    add_option(1, {.seconds = kCallSeconds, .update = situation.slice_bytes});
  }
}

void Costs::add_knob(Kind kind, int index, int place) {
  problem_.knobs.push_back({.place = place, .options = {}});
  meanings_.push_back({kind, index, {}});
}

void Costs::add_option(int value, const Option& option) {
  problem_.knobs.back().options.push_back(option);
  meanings_.back().values.push_back(value);
}

double Costs::piece_seconds() const {
  return (pieces_ - 1) * (kCallSeconds + situation_.parameter_tensors * kSecondsPerTensorInAPiece);
}

// Activations and weights share the link, so each may hide behind half of the computation.
double Costs::transfer_seconds(double bytes, double beside_seconds) const {
  // Once a file's pages are being written back, copies take longer than in the profiled step.
  const double seconds = (situation_.on_gpu ? 1 : 1.5) * bytes / profile_.link_bytes_per_second;
  const double hidden = window_bytes_ > 0 ? std::min(0.9 * seconds, beside_seconds / 2) : 0;
  return pieces_ * kCallSeconds + seconds - hidden;
}

void Costs::add_keeping(int index) {
  const BlockCall& call = profile_.calls[index];
  const Bytes kept = scaled(call.kept_bytes);
  const Bytes inputs = scaled(call.input_bytes);
  const Bytes remade = scaled(call.remade_backward_bytes);
  const double scale = situation_.scale;
  const double beside = kPasses * call.seconds * scale;
  const auto add = [&](Keeping keeping, const Option& option) {
    add_option(static_cast<int>(keeping), option);
  };
  add_knob(Kind::kKeeping, index, index);
  add(Keeping::kKeep, {.forward = scaled(call.kept_forward_bytes),
                       .between = kept,
                       .backward = scaled(call.kept_backward_bytes)});
  if (call.sent_bytes < kLeastWorthSaving) return;

  if (const RecomputeCost& recompute_cost = call.recompute_cost;
      recompute_cost.seconds > 0 && inputs < kept) {
    const double again = pieces_ * kCallSeconds + recompute_cost.seconds * scale;
    const Bytes selected = inputs + scaled(recompute_cost.product_bytes);
    if (recompute_cost.product_bytes > 0 && selected < kept) {
      add(Keeping::kSelective, {.seconds = again - recompute_cost.product_seconds * scale +
                                           pieces_ * recompute_cost.operators * kOperatorSeconds,
                                .forward = selected,
                                .between = selected,
                                .backward = remade + (selected - inputs) / 2});
    }
    add(Keeping::kRecompute,
        {.seconds = again, .forward = inputs, .between = inputs, .backward = remade});
    add(Keeping::kRecomputeFromLower,
        {.seconds = again + transfer_seconds(2 * call.input_bytes * scale, beside),
         .backward = remade,
         .lower = inputs});
    if (situation_.offloads_remade) {
      const Bytes moved = call.input_bytes + call.sent_bytes;
      add(Keeping::kRecomputeToLower, {.seconds = again + transfer_seconds(2 * moved * scale, 0),
                                       .backward = scaled(rise_in_backward(call, call)),
                                       .lower = inputs});
      // One call at a time has its activations there.
      problem_.lower_budget_bytes = std::min(
          problem_.lower_budget_bytes, std::max<Bytes>(situation_.lower_room_bytes - kept, 0));
    }
  }
  add_remaking(index);
  add(Keeping::kOffload, {.seconds = transfer_seconds(2 * call.sent_bytes * scale, beside),
                          .lower = scaled(call.sent_bytes)});
}

// The calls since the last stored input run once more. A call that has no cost of recomputing is
// one that the model checkpoints itself.
void Costs::add_remaking(int index) {
  int place = 0;
  while (place < index && profile_.calls[index - place].remakable_bytes > 0) ++place;
  const int depth = place % situation_.stored_input_stride;
  if (depth == 0) return;
  const BlockCall& call = profile_.calls[index];
  const BlockCall& earlier = profile_.calls[index - 1];
  const bool is_ours = call.recompute_cost.seconds > 0;
  const Bytes rest =
      std::max<Bytes>((is_ours ? call.input_bytes : call.sent_bytes) - call.remakable_bytes, 0);
  const Bytes rise = rise_in_backward(call, earlier);
  const double again = call.recompute_cost.seconds + depth * earlier.seconds;
  add_option(static_cast<int>(Keeping::kRecomputeFromEarlier),
             {.seconds = again * situation_.scale +
                         transfer_seconds(2 * call.remakable_bytes * situation_.scale, 0),
              .backward = scaled(std::max(rise, is_ours ? call.remade_backward_bytes : 0)),
              .lower = scaled(rest)});
}

void Costs::add_chunking(int index) {
  const BlockCall& call = profile_.calls[index];
  const Head& head = call.head;
  if (head.loss_bytes == 0) return;
  const Bytes lasting = scaled(head.lasting_bytes);
  const Bytes waiting = lasting + head.cast_bytes;
  const Bytes logits = scaled(head.loss_bytes);
  // The loss's backward pass is over before the layer's begins, which the chunks have measured.
  const Bytes of_layer = call.backward_bytes - call.backward_start_bytes;
  add_knob(Kind::kChunking, index, index);
  add_option(kWhole, {.forward = logits * 2 / 3 + scaled(head.narrow_bytes) + head.cast_bytes,
                      .between = logits / 3 + waiting,
                      .backward = std::max(logits - of_layer, logits / 3) + waiting,
                      .after = lasting + head.tied_bytes,
                      .update = -head.tied_bytes});
  const double flops_per_second = situation_.on_gpu ? 1.5e13 : 5e10;
  const double product_seconds = head.flops * situation_.scale / flops_per_second;
  const double seconds = pieces_ * kCallSeconds + kSmallProductsShare * product_seconds;
  if (head.eager_row_bytes > 0 && situation_.allows_eager) {
    const Bytes held = head.eager_weight_bytes + scaled(head.eager_row_bytes);
    // In the profiled step its backward pass also fetched its input.
    const Bytes temporary =
        of_layer - head.eager_weight_bytes - head.eager_row_bytes - call.kept_bytes;
    add_option(kEager, {.seconds = seconds,
                        .forward = held + std::max<Bytes>(temporary - call.temporary_bytes, 0),
                        .between = held});
  }
  add_option(kTwice, {.seconds = seconds + product_seconds});
}

void Costs::add_home(int index) {
  const Group& group = profile_.groups[index];
  const Bytes weights = group.weight_bytes;
  const Bytes gradients = group.gradient_bytes;
  const Bytes lasting = weights + group.state_bytes;
  const Bytes early = lasting + (situation_.accumulates || pieces_ > 1 ? gradients : 0);
  add_knob(Kind::kHome, index, group.call);
  if (!group.is_movable) {
    // The profiled step has seen its gradients come, so only the optimizer's moment lacks them.
    add_option(0, {0, early, early, early, early, lasting, gradients});
    return;
  }
  const Bytes all = lasting + gradients;
  // Its activations are freed while its gradients come.
  const Bytes coming = std::min(gradients, profile_.calls[group.call].gradient_backward_bytes);
  const bool is_measured = scale_ >= 1;
  add_option(static_cast<int>(Home::kDevice),
             {0, early, early, early, std::max(early, is_measured ? lasting + coming : all), all});
  const double beside = kPasses * profile_.calls[group.call].seconds * situation_.scale;
  const double step = gradients > 0 ? (all + lasting) / profile_.link_bytes_per_second : 0;
  const bool may_recompute = profile_.calls[group.call].recompute_cost.seconds > 0;
  const Bytes again = weights - (may_recompute ? 0 : group.unsaved_bytes);
  const auto sums =
      static_cast<Bytes>(pieces_ > kPiecesPerWideSum ? situation_.wide_sum_share * gradients : 0);
  for (const Home home : {Home::kLower, Home::kStreamed}) {
    const double bytes = 1.0 * pieces_ * (gradients + weights + (home == Home::kLower ? 0 : again));
    add_option(static_cast<int>(home), {.seconds = step + transfer_seconds(bytes, beside),
                                        .forward = weights,
                                        .between = home == Home::kLower ? again : 0,
                                        .backward = again,
                                        .lower = all + sums});
  }
}

Choices Costs::leanest() const {
  Choices choices;
  for (const Knob& knob : problem_.knobs) choices.push_back(std::ssize(knob.options) - 1);
  return choices;
}

std::vector<std::vector<Keeping>> Costs::keeping_options() const {
  std::vector<std::vector<Keeping>> options(profile_.calls.size());
  for (const auto& [kind, index, values] : meanings_) {
    if (kind != Kind::kKeeping) continue;
    for (const int value : values) options[index].push_back(static_cast<Keeping>(value));
  }
  return options;
}

// With anything in host memory the step is in slices anyway.
Choices Costs::as_applied(Choices choices) const {
  for (std::size_t at = 0; at < choices.size(); ++at) {
    if (meanings_[at].kind == Kind::kHome && choices[at] > 0) {
      choices.back() = std::ssize(problem_.knobs.back().options) - 1;
    }
  }
  return choices;
}

Plan Costs::plan_for(const Choices& chosen) const {
  const Choices choices = as_applied(chosen);
  const int calls = std::ssize(profile_.calls);
  Plan plan;
  plan.keeping.resize(calls);
  plan.is_chunked = plan.is_eager = std::vector<bool>(calls);
  plan.keeping_costs = plan.chunking_costs = std::vector<Cost>(calls);
  plan.homes.resize(profile_.groups.size());
  plan.home_costs.resize(profile_.groups.size());
  for (std::size_t at = 0; at < choices.size(); ++at) {
    const auto& [kind, index, values] = meanings_[at];
    const Option& plain = problem_.knobs[at].options.front();
    const Option& option = problem_.knobs[at].options[choices[at]];
    const Cost cost{
        std::max({plain.between - option.between, kind == Kind::kChunking ? plain.backward : 0,
                  plain.after - option.after, plain.update - option.update}),
        option.seconds};
    const int value = values[choices[at]];
    if (kind == Kind::kKeeping) {
      plan.keeping[index] = static_cast<Keeping>(value);
      plan.keeping_costs[index] = cost;
    } else if (kind == Kind::kChunking) {
      plan.is_chunked[index] = value != kWhole;
      plan.is_eager[index] = value == kEager;
      plan.chunking_costs[index] = cost;
    } else if (kind == Kind::kHome) {
      plan.homes[index] = static_cast<Home>(value);
      plan.home_costs[index] = cost;
    } else {
      plan.is_sliced = value != 0;
      plan.slicing_saved_bytes = cost.saved_bytes;
    }
  }
  const Outcome outcome = validate(problem_, choices);
  plan.saves_nothing = std::ranges::count(choices, 0) == std::ssize(choices);
  plan.piece_samples = pieces_ > 1 ? (situation_.samples + pieces_ - 1) / pieces_ : 0;
  plan.window_bytes = outcome.lower_bytes > 0 ? window_bytes_ : 0;
  plan.fits = outcome.fits;
  plan.lower_bytes = outcome.lower_bytes;
  plan.peak_bytes = plan.bound_bytes = outcome.peak_bytes - 2 * (window_bytes_ - plan.window_bytes);
  plan.peaks_in_backward = outcome.peak_moment >= calls;
  plan.peak_call =
      plan.peaks_in_backward ? 2 * calls - 1 - outcome.peak_moment : outcome.peak_moment;
  plan.plain_seconds = kPasses * forward_seconds_;
  plan.added_seconds = outcome.seconds + piece_seconds();
  add_tiles(plan);
  // A call that makes the next one's input again must have kept its own.
  for (int index = 1; index < calls; ++index) {
    if (plan.keeping[index] != Keeping::kRecomputeFromEarlier) continue;
    if (profile_.calls[index - 1].recompute_cost.seconds <= 0) continue;
    Keeping& earlier = plan.keeping[index - 1];
    if (earlier == Keeping::kKeep) earlier = Keeping::kRecompute;
    if (earlier == Keeping::kOffload) earlier = Keeping::kRecomputeFromLower;
  }
  return plan;
}

// Tiles are run again in the backward pass. Their share of a call's time is that of its
// activations.
void Costs::add_tiles(Plan& plan) const {
  for (const BlockCall& call : profile_.calls) {
    const double share =
        1.0 * call.tiled_bytes / std::max<Bytes>(call.tiled_bytes + call.sent_bytes, 1);
    const Cost cost{scaled(call.tiled_bytes), share * call.seconds * situation_.scale};
    plan.tiling_costs.push_back(cost);
    plan.added_seconds += cost.seconds;
    plan.saves_nothing = plan.saves_nothing && call.tiled_bytes == 0;
  }
}

Bytes Costs::expected_peak(const Plan& plan) const {
  if (scale_ != 1 || profile_.timeline.events.empty() ||
      std::ranges::any_of(plan.keeping, [](Keeping one) { return one > Keeping::kOffload; })) {
    return plan.bound_bytes;  // the timeline is of another step
  }
  // The timeline has the calls' own bytes and all that moves.
  Problem beside{std::vector(problem_.base_bytes.size(), situation_.other_bytes), {}};
  Bytes update_bytes = situation_.other_bytes;
  for (std::size_t at = 0; at < meanings_.size(); ++at) {
    const auto& [kind, index, values] = meanings_[at];
    const Knob& knob = problem_.knobs[at];
    const bool is_saving = kind == Kind::kChunking ? plan.is_chunked[index]
                           : kind == Kind::kSlicing
                               ? plan.is_sliced
                               : kind == Kind::kKeeping || plan.homes[index] != Home::kDevice;
    const bool is_eager = kind == Kind::kChunking && plan.is_eager[index];
    const Option& option = knob.options[is_eager    ? kEager
                                        : is_saving ? knob.options.size() - 1
                                                    : 0];
    update_bytes += option.after + option.update;
    if (kind == Kind::kChunking) {
      beside.knobs.push_back({knob.place, {option}});
      beside.knobs.back().options[0].backward = is_saving ? 0 : option.between;
    }
    if (kind != Kind::kHome) continue;
    for (Bytes& bytes : beside.base_bytes) bytes += option.before;
  }
  const Bytes pass_bytes = forecast_peak(
      profile_, plan, moments_of(beside, Choices(beside.knobs.size())), situation_.accumulates);
  return std::max(pass_bytes, update_bytes);
}

}  // namespace vramgov::plan
