#include "savings/profiler.h"

#include <algorithm>
#include <queue>
#include <utility>

namespace vramgov::plan {
namespace {

using Event = Timeline::Event;
using What = Timeline::What;

// PCIe 3, until a copy has been timed.
constexpr double kNominalLink = 12e9;

void raise(Bytes& bytes, Bytes to) { bytes = std::max(bytes, to); }

// Works out each call's figures, and takes the copies of weights out of the events'. The
// figures must hold under any plan, so they have all that a recomputed call could retain.
class Reader {
 public:
  explicit Reader(Profile& profile)
      : calls_(profile.calls),
        groups_(profile.groups),
        items_(profile.timeline.items),
        storages_(items_.size()),
        away_(calls_.size()),
        weights_(calls_.size()),
        rises_(calls_.size()) {}

  void read(Event& event) {
    take_lap(event);
    const Bytes weight_bytes = all_weight_bytes_;
    switch (event.what) {
      case What::kCall:
        call_ = event.which;
        is_inside_ = true;
        level_bytes_ = event.now_bytes + retained_bytes_ - weights_[call_];
        break;
      case What::kEndOfCall:
        is_inside_ = false;
        break;
      case What::kBackward:
        begin_backward(event);
        break;
      case What::kInput:
        if (calls_[call_].recompute_cost.seconds > 0) storages_[event.which].reader = call_;
        break;
      case What::kSaved:
        storages_[event.which].saver = call_;
        storages_[event.which].outlasts_recomputation =
            !is_inside_ || storages_[event.which].reader == call_;
        break;
      case What::kDied:
        died(event.which);
        break;
      case What::kFetching:
        fetching(event.which);
        break;
      case What::kGradient:
        if (const Timeline::Item& item = items_[event.which]; groups_[item.group].call == call_) {
          gradient_bytes_ += item.bytes;
        }
        break;
      case What::kEndOfForward:
      case What::kSpent:
      case What::kMark:
        break;
    }
    event.peak_bytes -= weight_bytes;
    event.now_bytes -= weight_bytes;
  }

  void add_up_saved() {
    for (Group& group : groups_) group.unsaved_bytes = group.weight_bytes;
    for (std::size_t item = 0; item < items_.size(); ++item) {
      const Bytes bytes = items_[item].bytes;
      const int group = items_[item].group;
      if (storages_[item].saver < 0) continue;
      if (group < 0) {
        calls_[storages_[item].saver].sent_bytes += bytes;
        raise(calls_[storages_[item].saver].largest_sent_bytes, bytes);
      } else {
        groups_[group].unsaved_bytes = std::max<Bytes>(groups_[group].unsaved_bytes - bytes, 0);
      }
    }
  }

 private:
  struct Storage {
    int saver = -1;                       // the last call that saved it
    bool outlasts_recomputation = false;  // of that call
    int reader = -1;  // the last call that took it as an input, and may be recomputed
    bool is_away = false;
    bool is_fetched = false;
  };

  void take_lap(Event& event) {
    // A storage's last reference goes before its memory does, so a lap may start with it.
    if (event.peak_bytes <= last_bytes_) {
      event.peak_bytes = std::max(event.now_bytes, last_bytes_ - leaving_bytes_);
    }
    last_bytes_ = event.now_bytes;
    const bool is_leaving = event.what == What::kDied || event.what == What::kGradient;
    leaving_bytes_ = is_leaving ? items_[event.which].bytes : 0;
    BlockCall& call = calls_[call_];
    const Bytes bytes = event.peak_bytes + retained_bytes_ - weights_[call_];
    const Bytes kept_bytes = bytes + away_[call_];
    raise(is_backward_ ? call.backward_bytes : call.forward_bytes, bytes);
    raise(is_backward_ ? call.kept_backward_bytes : call.kept_forward_bytes, kept_bytes);
    if (is_backward_) raise(call.gradient_backward_bytes, bytes + gradient_bytes_);
    if (!is_backward_) raise(call.temporary_bytes, event.peak_bytes - event.now_bytes);
    if (is_inside_) raise(rises_[call_], kept_bytes - level_bytes_);
  }

  void begin_backward(const Event& event) {
    call_ = event.which;
    is_backward_ = true;
    gradient_bytes_ = 0;
    while (!retained_.empty() && retained_.top().first > call_) {
      const int item = retained_.top().second;
      retained_.pop();
      retained_bytes_ -= items_[item].bytes;
      leave(item);
    }
    const Bytes start_bytes = event.now_bytes + retained_bytes_ - weights_[call_];
    calls_[call_].backward_start_bytes = start_bytes;
    calls_[call_].remade_backward_bytes = start_bytes + rises_[call_];
  }

  void count_weight(int group, Bytes bytes) {
    weights_[groups_[group].call] += bytes;
    all_weight_bytes_ += bytes;
  }

  void fetching(int item) {
    const Bytes bytes = items_[item].bytes;
    const int group = items_[item].group;
    Storage& storage = storages_[item];
    if (group >= 0) {
      count_weight(group, bytes);
    } else if (!std::exchange(storage.is_fetched, true) && storage.is_away) {
      away_[storage.saver] -= bytes;
    }
  }

  void died(int item) {
    const Timeline::Item& dead = items_[item];
    if (dead.group >= 0) {
      count_weight(dead.group, -dead.bytes);
    } else if (dead.first_retainer >= 0 && dead.first_retainer <= call_) {
      retained_.emplace(dead.first_retainer, item);
      retained_bytes_ += dead.bytes;
    } else {
      leave(item);
    }
  }

  void leave(int item) {
    const Bytes bytes = items_[item].bytes;
    Storage& storage = storages_[item];
    if (storage.is_fetched) return;
    if (storage.saver >= 0) {
      storage.is_away = true;
      away_[storage.saver] += bytes;
      if (!is_backward_) calls_[storage.saver].kept_bytes += bytes;
    }
    if (is_backward_) return;
    if (storage.reader >= 0) calls_[storage.reader].input_bytes += bytes;
    if (storage.outlasts_recomputation && storage.saver != storage.reader) {
      calls_[storage.saver].input_bytes += bytes;
    }
  }

  std::vector<BlockCall>& calls_;
  std::vector<Group>& groups_;
  const std::vector<Timeline::Item>& items_;
  std::vector<Storage> storages_;
  std::vector<Bytes> away_;     // each call's activations that are off the device
  std::vector<Bytes> weights_;  // copies of those of the groups that each call is the last to use
  std::vector<Bytes> rises_;    // of each call's forward pass, with its activations kept
  std::priority_queue<std::pair<int, int>> retained_;  // dead items, after their first retainers
  Bytes retained_bytes_ = 0;
  int call_ = 0;
  bool is_inside_ = false;
  bool is_backward_ = false;
  Bytes level_bytes_ = 0;
  Bytes gradient_bytes_ = 0;  // that this backward pass has sent away
  Bytes last_bytes_ = 0;
  Bytes leaving_bytes_ = 0;
  Bytes all_weight_bytes_ = 0;
};

}  // namespace

Profiler::Profiler(std::vector<Group> groups, std::function<Usage()> lap)
    : lap_(std::move(lap)), start_bytes_(lap_().allocated_bytes) {
  profile_.groups = std::move(groups);
}

void Profiler::log(What what, int which) {
  if (is_finished_) return;  // storages go on dying
  const Usage usage = lap_();
  profile_.timeline.events.push_back(
      {what, which, usage.peak_bytes - start_bytes_, usage.allocated_bytes - start_bytes_});
}

int Profiler::begin_call() {
  const int call = std::ssize(profile_.calls);
  profile_.calls.emplace_back();
  log(What::kCall, call);
  copy_seconds_before_call_ = copy_seconds_;
  return call;
}

void Profiler::end_call(double seconds) {
  log(What::kEndOfCall, 0);
  profile_.calls.back().seconds =
      std::max(seconds - (copy_seconds_ - copy_seconds_before_call_), 1e-6);
}

void Profiler::set_recompute_cost(const RecomputeCost& recompute_cost) {
  BlockCall& call = profile_.calls.back();
  call.recompute_cost = recompute_cost;
  // The first run had our copies and cold caches to cope with, and the second was watched.
  if (recompute_cost.seconds > 0) {
    call.seconds = call.recompute_cost.seconds = std::min(call.seconds, recompute_cost.seconds);
    call.recompute_cost.product_seconds *= call.seconds / recompute_cost.seconds;
  }
  lap_();
}

void Profiler::chunked(int call, const Head& head) { profile_.calls.at(call).head = head; }

void Profiler::retains_graph() {
  for (BlockCall& call : profile_.calls) call.recompute_cost.product_bytes = 0;
}

void Profiler::cannot_recompute(int call) {
  profile_.calls.at(call).recompute_cost = {};
  profile_.calls[call].remakable_bytes = 0;
  if (call + 1 < std::ssize(profile_.calls)) profile_.calls[call + 1].remakable_bytes = 0;
}

void Profiler::can_remake_input(Bytes bytes) { profile_.calls.back().remakable_bytes = bytes; }

void Profiler::tiled(Bytes saved_bytes) { profile_.calls.back().tiled_bytes = saved_bytes; }

void Profiler::is_checkpointed() { profile_.calls.back().is_checkpointed = true; }

void Profiler::looks_up(int group, Bytes rows_bytes) {
  profile_.groups.at(group).lookup_call = std::ssize(profile_.calls) - 1;
  profile_.groups[group].rows_bytes += rows_bytes;
}

void Profiler::can_narrow(int group, Bytes narrow_bytes) {
  Group& narrowed = profile_.groups.at(group);  // a step may have several forward passes
  narrowed.narrow_bytes = std::min(narrowed.narrow_bytes + narrow_bytes, narrowed.weight_bytes / 2);
}

void Profiler::must_stay(int group) { profile_.groups.at(group).is_movable = false; }

void Profiler::begin_backward(int call) {
  if (backward_call_ >= 0 && call >= backward_call_) return;
  backward_call_ = call;
  log(What::kBackward, call);
}

void Profiler::end_forward() { log(What::kEndOfForward, 0); }

int Profiler::add_storage(Bytes bytes) { return add_weight(-1, bytes); }

int Profiler::add_weight(int group, Bytes bytes) {
  profile_.timeline.items.push_back({bytes, group});
  saves_.push_back(0);
  if (group >= 0) raise(profile_.groups.at(group).largest_bytes, bytes);
  return std::ssize(profile_.timeline.items) - 1;
}

void Profiler::saved(int item) {
  ++saves_.at(item);
  if (!profile_.calls.empty()) log(What::kSaved, item);
}

void Profiler::is_retained(int item) {
  Timeline::Item& retained = profile_.timeline.items.at(item);
  retained.last_retainer = std::ssize(profile_.calls) - 1;
  if (retained.first_retainer < 0) retained.first_retainer = retained.last_retainer;
}

void Profiler::is_input(int item) { log(What::kInput, item); }
void Profiler::died(int item) { log(What::kDied, item); }
bool Profiler::unpacked(int item) { return --saves_.at(item) == 0; }
void Profiler::spent(int item) { log(What::kSpent, item); }
void Profiler::mark() { log(What::kMark, 0); }
void Profiler::sent_gradient(int item) { log(What::kGradient, item); }

void Profiler::fetching(int item) {
  if (const int group = profile_.timeline.items.at(item).group; group >= 0 && backward_call_ < 0) {
    profile_.groups.at(group).call = std::max<int>(std::ssize(profile_.calls) - 1, 0);
  }
  log(What::kFetching, item);
}

// Only fetches show the link's speed, since a first send also pays for its buffer's pages.
void Profiler::copied(Bytes bytes, double seconds, bool is_fetch) {
  copy_seconds_ += seconds;
  if (!is_fetch) return;
  fetched_bytes_ += bytes;
  fetch_seconds_ += seconds;
}

Profile Profiler::finish() {
  mark();
  is_finished_ = true;
  Profile profile = profile_;
  if (profile.calls.empty()) profile.calls.emplace_back();
  Reader reader(profile);
  for (Event& event : profile.timeline.events) reader.read(event);
  reader.add_up_saved();
  for (BlockCall& call : profile.calls) {
    call.kept_forward_bytes = std::max<Bytes>(call.kept_forward_bytes - call.forward_bytes, 0);
    call.kept_backward_bytes = std::max<Bytes>(call.kept_backward_bytes - call.backward_bytes, 0);
    call.gradient_backward_bytes =
        std::max<Bytes>(call.gradient_backward_bytes - call.backward_bytes, 0);
    call.remade_backward_bytes =
        std::max(call.remade_backward_bytes + call.input_bytes - call.backward_bytes,
                 call.kept_backward_bytes);
  }
  profile.link_bytes_per_second =
      fetch_seconds_ > 0 ? fetched_bytes_ / fetch_seconds_ : kNominalLink;
  return profile;
}

}  // namespace vramgov::plan
