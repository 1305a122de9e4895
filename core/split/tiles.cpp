#include "split/tiles.h"

#include <algorithm>
#include <unordered_map>

#include "split/layout.h"

namespace vramgov {
namespace {

Bytes bytes_of(const TensorView& view) { return view.elements() * view.element_bytes; }

// A storage that follows from the inputs, or is made from nothing, as a mask is.
struct Activation {
  Bytes bytes = 0;  // 0 for an input
  int first = 0;
  int last = 0;
};

using Activations = std::unordered_map<std::uint64_t, Activation>;

Activations activations_of(const Trace& trace) {
  Activations found;
  for (const TensorView& input : trace.batch) found[input.storage] = {};
  for (int index = 0; index < std::ssize(trace.operators); ++index) {
    const Operator& op = trace.operators[index];
    bool follows = op.inputs.empty();
    for (const Argument& input : op.inputs) {
      if (const auto known = found.find(input.tensor.storage); known != found.end()) {
        known->second.last = index;
        follows = true;
      }
    }
    if (!follows) continue;
    for (const TensorView& output : op.outputs) {
      found.try_emplace(output.storage, Activation{bytes_of(output), index, index});
    }
  }
  return found;
}

Bytes take(Activations& activations, std::uint64_t storage) {
  const auto node = activations.extract(storage);
  return node ? node.mapped().bytes : 0;
}

// The CPU copies a convolution's input and result to a layout of its own. cuDNN does without if
// there is no room.
Bytes reordered_bytes(const Operator& op) {
  if (op.name != "convolution") return 0;
  return bytes_of(op.inputs.at(0).tensor) + bytes_of(op.outputs.at(0));
}

}  // namespace

plan::Footprint footprint_of(const Trace& trace, const std::vector<std::uint64_t>& saved,
                             const std::vector<std::uint64_t>& boundaries, bool on_gpu) {
  plan::Footprint footprint;
  Activations activations = activations_of(trace);
  const int end = std::ssize(trace.operators);
  for (const TensorView& input : trace.batch) footprint.input_bytes += bytes_of(input);
  for (const TensorView& output : trace.outputs) {
    if (activations.contains(output.storage)) activations[output.storage].last = end;
  }
  std::vector<Bytes> changes(end + 2);
  for (const auto& [storage, activation] : activations) {
    changes[activation.first] += activation.bytes;
    changes[activation.last + 1] -= activation.bytes;
    footprint.largest_bytes = std::max(footprint.largest_bytes, activation.bytes);
  }
  for (int index = 0; index < end && !on_gpu; ++index) {
    const Bytes bytes = reordered_bytes(trace.operators[index]);
    changes[index] += bytes;
    changes[index + 1] -= bytes;
  }
  for (Bytes alive = 0; const Bytes change : changes) {
    footprint.passing_bytes = std::max(footprint.passing_bytes, alive += change);
  }
  for (Activations left = activations; const std::uint64_t storage : boundaries) {
    footprint.boundary_bytes += take(left, storage);
  }
  for (const TensorView& output : trace.outputs) {
    footprint.output_bytes += take(activations, output.storage);
  }
  for (const std::uint64_t storage : saved) footprint.saved_bytes += take(activations, storage);
  footprint.draws = std::ranges::any_of(trace.operators, &Operator::random);
  return footprint;
}

Separation separate_tiles(const Trace& whole, const Trace& tile) {
  Separation separation = separate(whole, tile, {.training = false, .trusting = false});
  if (!separation.obstacle.empty()) return separation;
  if (!separation.sites.empty()) {
    return Separation::refusal("adds up the samples, or uses their number",
                               separation.sites.front().op);
  }
  if (separation.output_axes.empty() || std::ranges::count(separation.output_axes, -1) > 0) {
    return Separation::refusal("it returns a tensor that does not have a row for each sample", -1);
  }
  for (int index = 0; index < std::ssize(whole.operators); ++index) {
    const Operator& op = whole.operators[index];
    if (op.random && growing_axes(op.outputs.at(0), tile.operators[index].outputs.at(0)).empty()) {
      return Separation::refusal("draws random numbers that all the samples share", index);
    }
  }
  return separation;
}

}  // namespace vramgov
