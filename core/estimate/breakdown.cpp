#include "estimate/breakdown.h"

#include <algorithm>
#include <map>

namespace vramgov::estimate {
namespace {

Bytes change_bytes(const Trace& trace, const Event& event) {
  if (event.action == Action::kEmptyCache) return 0;
  const Bytes bytes = trace.blocks[event.block].bytes;
  return event.action == Action::kAllocate ? bytes : -bytes;
}

// `until` says for each kind how many events count.
std::vector<LayerWeight> weigh_layers(const Trace& trace,
                                      const std::array<std::size_t, kKinds>& until) {
  std::map<int, LayerWeight> layers;
  for (std::size_t at = 0; at < trace.events.size(); ++at) {
    const Bytes bytes = change_bytes(trace, trace.events[at]);
    if (bytes == 0) continue;
    const Block& block = trace.blocks[trace.events[at].block];
    const auto kind = static_cast<int>(block.kind);
    if (block.layer == kNoLayer || block.kind >= Kind::kTemporaries || at >= until[kind]) continue;
    LayerWeight& weight = layers[block.layer];
    weight.layer = block.layer;
    weight.bytes[kind] += bytes;
    weight.total_bytes += bytes;
  }
  std::vector<LayerWeight> weights;
  for (const auto& [layer, weight] : layers) {
    if (weight.total_bytes > 0) weights.push_back(weight);
  }
  return weights;
}

}  // namespace

Breakdown break_down(const Trace& trace, std::size_t layer_count) {
  Breakdown found;
  BytesByKind now{};
  std::array<std::size_t, kKinds> most_after{};
  Bytes total_bytes = 0;
  Bytes peak_bytes = 0;
  for (std::size_t at = 0; at < trace.events.size(); ++at) {
    const Event& event = trace.events[at];
    const Bytes bytes = change_bytes(trace, event);
    if (bytes == 0) continue;
    const auto kind = static_cast<int>(trace.blocks[event.block].kind);
    now[kind] += bytes;
    total_bytes += bytes;
    if (now[kind] > found.most[kind]) {
      found.most[kind] = now[kind];
      most_after[kind] = at + 1;
    }
    if (total_bytes > peak_bytes) {
      peak_bytes = total_bytes;
      found.at_peak = now;
      found.peak_phase = event.phase;
      found.peak_pass = event.pass;
    }
  }
  auto& layers = found.heaviest_layers = weigh_layers(trace, most_after);
  std::ranges::stable_sort(layers, std::greater{}, &LayerWeight::total_bytes);
  layers.resize(std::min(layers.size(), layer_count));
  return found;
}

}  // namespace vramgov::estimate
