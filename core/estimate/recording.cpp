#include "estimate/recording.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace vramgov::estimate {

Recording::Mark& Recording::add_mark() {
  const Mark& last = marks_.back();
  return marks_.emplace_back(
      Mark{last.phase, last.step, last.pass, last.layer, last.ended, {}, {}});
}

int Recording::enter(Phase phase) {
  Mark& mark = add_mark();
  mark.phase = phase;
  mark.layer = kNoLayer;
  return std::ssize(marks_) - 1;
}

int Recording::enter_layer(int layer) {
  add_mark().layer = layer;
  return std::ssize(marks_) - 1;
}

int Recording::begin_pass() {
  const int mark = enter(Phase::kForward);
  ++marks_.back().pass;
  return mark;
}

int Recording::end_step() {
  ++add_mark().step;
  return std::ssize(marks_) - 1;
}

int Recording::mark() {
  add_mark();
  return std::ssize(marks_) - 1;
}

int Recording::end() {
  add_mark().ended = true;
  return std::ssize(marks_) - 1;
}

void Recording::label(const std::vector<Address>& addresses, const std::vector<int>& layers,
                      Kind kind) {
  for (std::size_t at = 0; at < addresses.size(); ++at) {
    marks_.back().labels.push_back({addresses[at], layers.at(at), kind});
  }
}

void Recording::label_outputs(const std::vector<Address>& addresses) {
  marks_.back().outputs = addresses;
}

void Recording::saw_convolution(Bytes bytes) {
  convolution_bytes_ = std::max(convolution_bytes_, bytes);
}

Block* Recording::holder(Address address) {
  auto at = live_.upper_bound(address);
  if (at == live_.begin()) return nullptr;
  Block& block = trace_.blocks[(--at)->second];
  return address < at->first + block.bytes ? &block : nullptr;
}

const Recording::Mark& Recording::reach(int mark) {
  // An unmarked entry belongs to the backward pass that began right after the last mark seen.
  if (mark == kUnmarked) {
    mark = reached_;
    while (mark + 1 < std::ssize(marks_) && marks_[mark].phase != Phase::kBackward &&
           marks_[mark + 1].pass == marks_[reached_].pass) {
      ++mark;
    }
    if (marks_[mark].phase != Phase::kBackward) mark = reached_;
  }
  while (reached_ < std::min<int>(mark, std::ssize(marks_) - 1)) {
    const int pass = marks_[reached_].pass;
    const bool was_forward = marks_[reached_].phase != Phase::kOther;
    Mark& next = marks_[++reached_];
    next.position = trace_.events.size();
    for (const Label& label : next.labels) {
      if (Block* block = holder(label.address)) {
        block->kind = label.kind;
        block->layer = label.layer;
      }
    }
    for (const Address address : next.outputs) {
      if (Block* block = holder(address)) block->is_output = true;
    }
    // What outlives a forward pass is an activation, and so is the batch that came before it.
    const bool is_after_forward = next.phase > Phase::kForward && next.phase != Phase::kOther;
    if (is_after_forward || next.ended || (next.pass > pass && pass > 0 && was_forward)) {
      for (const int born : born_in_forward_) {
        Block& block = trace_.blocks[born];
        if (!is_freed_[born] && block.kind == Kind::kTemporaries) block.kind = Kind::kActivations;
      }
      born_in_forward_.clear();
    }
  }
  return marks_[reached_];
}

void Recording::add_event(Action action, int block) {
  if (trace_.events.size() == kMaxEvents) {
    throw Error("the job used the GPU's allocator more than " + std::to_string(kMaxEvents) +
                " times before its last step. Estimate fewer steps, or less accumulation.");
  }
  const Mark& mark = marks_[reached_];
  trace_.events.push_back({action, mark.phase, block, mark.step, mark.pass});
}

void Recording::allocated(int mark, Address address, Bytes bytes, Address stream) {
  const Mark& now = reach(mark);
  if (now.ended) return;
  const int block = std::ssize(trace_.blocks);
  const int index = streams_.emplace(stream, streams_.size()).first->second;
  trace_.blocks.push_back({.bytes = bytes, .stream = index, .layer = now.layer});
  is_freed_.push_back(false);
  live_[address] = block;
  if (now.phase <= Phase::kForward || now.phase == Phase::kOther) born_in_forward_.push_back(block);
  add_event(Action::kAllocate, block);
}

void Recording::freed(int mark, Address address) {
  const Mark& now = reach(mark);
  const auto node = live_.extract(address);
  if (node.empty()) return;
  Block& block = trace_.blocks[node.mapped()];
  is_freed_[node.mapped()] = true;
  if (now.ended) {
    block.kind = Kind::kWorkspaces;
    return;
  }
  block.is_output |= now.phase == Phase::kLetGo;
  add_event(Action::kFree, node.mapped());
}

void Recording::reserved(int mark, Bytes bytes) {
  if (reach(mark).ended) return;
  reserved_bytes_ += bytes;
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
  if (bytes < 0 && !trace_.events.empty() && trace_.events.back().action != Action::kEmptyCache) {
    add_event(Action::kEmptyCache, 0);
  }
}

void Recording::finish() { reach(std::ssize(marks_) - 1); }

}  // namespace vramgov::estimate
