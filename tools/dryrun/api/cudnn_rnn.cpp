// cuDNN's RNNs. The weights' sizes are exact. cuDNN documents no others, so they follow from what
// the backward pass of each kind of cell needs.
#include <array>
#include <cstddef>
#include <numeric>

#include "dryrun/api/cudnn.h"
#include "dryrun/api/guessed_sizes.h"

namespace vramgov::dryrun {
namespace {

struct Cell {
  std::size_t gates;
  std::size_t saved_vectors;  // of the hidden size, for each token
};

// By cudnnRNNMode_t: ReLU, tanh, LSTM and GRU. All save their output. An LSTM adds its gates and
// cell state, and a GRU its gates and the recurrent half of its candidate.
constexpr std::array<Cell, 4> kCells{{{1, 1}, {1, 1}, {4, 6}, {3, 5}}};
constexpr int kDoubleBias = 2;
constexpr int kLinearInput = 0;
constexpr int kTrainingMode = 1;
constexpr std::size_t kDropoutStateBytes = std::size_t{1} << 20;

struct DropoutDescriptor {
  float probability = 0;
};

struct RNNDataDescriptor {
  std::size_t tokens = 0;
};

// The weight space holds the matrices of all pseudo-layers (each layer's directions in turn), then
// their biases. A pseudo-layer has a matrix for each gate's input, one for each gate's state, and
// perhaps a projection. Sizes are in elements.
struct RNNDescriptor {
  Cell cell = kCells.front();
  int data_type = 0;
  std::size_t directions = 1;
  std::size_t layers = 0;
  std::size_t input_size = 0;
  std::size_t hidden_size = 0;
  std::size_t output_size = 0;
  bool has_dropout = false;

  std::size_t pseudo_layers() const { return layers * directions; }
  bool projects() const { return output_size != hidden_size; }
  std::size_t biases() const { return 2 * cell.gates; }
  std::size_t matrices() const { return biases() + (projects() ? 1 : 0); }
  std::size_t rows(std::size_t id) const { return id < biases() ? hidden_size : output_size; }

  std::size_t columns(std::size_t layer, std::size_t id) const {
    if (id < cell.gates) return layer < directions ? input_size : directions * output_size;
    return id < biases() ? output_size : hidden_size;
  }

  std::size_t matrix_offset(std::size_t layer, std::size_t id) const {
    std::size_t offset = 0;
    for (std::size_t index = 0; index < layer * matrices() + id; ++index) {
      offset += rows(index % matrices()) * columns(index / matrices(), index % matrices());
    }
    return offset;
  }

  std::size_t bias_offset(std::size_t layer, std::size_t id) const {
    return matrix_offset(pseudo_layers(), 0) + (layer * biases() + id) * hidden_size;
  }

  std::size_t reserve_per_token() const {
    const std::size_t saved = cell.saved_vectors * hidden_size + (projects() ? output_size : 0);
    const std::size_t dropped = has_dropout ? (layers - 1) * directions * output_size : 0;
    return pseudo_layers() * saved + dropped;
  }

  // One layer's gates, or their gradients, and what it hands to the next.
  std::size_t workspace_per_token() const {
    return directions * (cell.gates * hidden_size + output_size);
  }

  std::size_t bytes(std::size_t elements) const {
    return elements * cudnn_element_bytes(data_type);
  }
};

int set_dropout(DropoutDescriptor* dropout, float probability) {
  return cudnn_call([&] { put(dropout, DropoutDescriptor{probability}); });
}

void describe_weight(TensorDescriptor* tensor, int data_type, std::size_t rows,
                     std::size_t columns) {
  if (tensor == nullptr) return;
  const int height = static_cast<int>(rows);
  const int width = static_cast<int>(columns);
  *tensor = {data_type, {1, height, width}, {height * width, width, 1}};
}

}  // namespace

VRAMGOV_CUDNN_DESCRIPTOR(DropoutDescriptor)
VRAMGOV_CUDNN_DESCRIPTOR(RNNDataDescriptor)
VRAMGOV_CUDNN_DESCRIPTOR(RNNDescriptor)

VRAMGOV_EXPORT int cudnnDropoutGetStatesSize(void*, std::size_t* bytes) {
  return cudnn_call([&] { put(bytes, kDropoutStateBytes); });
}

VRAMGOV_EXPORT int cudnnSetDropoutDescriptor(void* dropout, void*, float probability) {
  return set_dropout(static_cast<DropoutDescriptor*>(dropout), probability);
}

VRAMGOV_EXPORT int cudnnRestoreDropoutDescriptor(void* dropout, void*, float probability) {
  return set_dropout(static_cast<DropoutDescriptor*>(dropout), probability);
}

VRAMGOV_EXPORT int cudnnSetRNNDataDescriptor(void* data, int, int, int, int batch_size, int,
                                             const int* lengths) {
  return cudnn_call([&] {
    require(batch_size > 0 && lengths != nullptr);
    const std::size_t tokens = std::accumulate(lengths, lengths + batch_size, std::size_t{0});
    put(static_cast<RNNDataDescriptor*>(data), RNNDataDescriptor{tokens});
  });
}

VRAMGOV_EXPORT int cudnnSetRNNDescriptor_v8(void* rnn, int, unsigned cell, int bias_mode,
                                            int is_bidirectional, int input_mode, int data_type,
                                            int, int, int input_size, int hidden_size,
                                            int projected_size, int layers, const void* dropout) {
  return cudnn_call([&] {
    // torch uses no other modes, and keeps zeros for the biases of an RNN without any.
    require(cell < kCells.size() && bias_mode == kDoubleBias && input_mode == kLinearInput);
    require(input_size > 0 && layers > 0 && 0 < projected_size && projected_size <= hidden_size);
    const auto* drops = static_cast<const DropoutDescriptor*>(dropout);
    put(static_cast<RNNDescriptor*>(rnn),
        RNNDescriptor{.cell = kCells[cell],
                      .data_type = data_type,
                      .directions = is_bidirectional != 0 ? 2U : 1U,
                      .layers = static_cast<std::size_t>(layers),
                      .input_size = static_cast<std::size_t>(input_size),
                      .hidden_size = static_cast<std::size_t>(hidden_size),
                      .output_size = static_cast<std::size_t>(projected_size),
                      .has_dropout = drops != nullptr && drops->probability > 0});
  });
}

VRAMGOV_EXPORT int cudnnGetRNNWeightSpaceSize(void*, const void* descriptor, std::size_t* bytes) {
  return cudnn_call([&] {
    const auto& rnn = described<RNNDescriptor>(descriptor);
    put(bytes, rnn.bytes(rnn.bias_offset(rnn.pseudo_layers(), 0)));
  });
}

VRAMGOV_EXPORT int cudnnGetRNNWeightParams(void*, const void* descriptor, unsigned layer,
                                           std::size_t, std::byte* weights, unsigned id,
                                           TensorDescriptor* matrix, void** matrix_address,
                                           TensorDescriptor* bias, void** bias_address) {
  return cudnn_call([&] {
    const auto& rnn = described<RNNDescriptor>(descriptor);
    require(layer < rnn.pseudo_layers() && id < rnn.matrices());
    describe_weight(matrix, rnn.data_type, rnn.rows(id), rnn.columns(layer, id));
    if (matrix_address != nullptr) {
      *matrix_address = weights + rnn.bytes(rnn.matrix_offset(layer, id));
    }
    const bool has_bias = id < rnn.biases();
    describe_weight(bias, rnn.data_type, has_bias ? rnn.hidden_size : 0, 1);
    if (bias_address != nullptr) {
      *bias_address = has_bias ? weights + rnn.bytes(rnn.bias_offset(layer, id)) : nullptr;
    }
  });
}

VRAMGOV_EXPORT int cudnnGetRNNTempSpaceSizes(void*, const void* descriptor, int mode,
                                             const void* data, std::size_t* workspace_bytes,
                                             std::size_t* reserve_bytes) {
  return cudnn_call([&] {
    note_guessed(GuessedSize::kRnn);
    const auto& rnn = described<RNNDescriptor>(descriptor);
    const std::size_t tokens = described<RNNDataDescriptor>(data).tokens;
    if (workspace_bytes != nullptr)
      *workspace_bytes = rnn.bytes(tokens * rnn.workspace_per_token());
    if (reserve_bytes != nullptr) {
      *reserve_bytes = mode == kTrainingMode ? rnn.bytes(tokens * rnn.reserve_per_token()) : 0;
    }
  });
}

VRAMGOV_SUCCEEDS(cudnnRNNForward)
VRAMGOV_SUCCEEDS(cudnnRNNBackwardData_v8)
VRAMGOV_SUCCEEDS(cudnnRNNBackwardWeights_v8)

}  // namespace vramgov::dryrun
