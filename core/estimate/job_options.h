// How a model is run, and the least memory that this takes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "estimate/breakdown.h"

namespace vramgov::estimate {

inline constexpr std::int64_t kMaxBatchSize = std::int64_t{1} << 30;
inline constexpr int kMaxAccumulation = 1 << 20;
inline constexpr int kMaxWorldSize = 1 << 14;

struct JobOptions {
  std::int64_t batch_size = 1;
  std::int64_t accumulation = 1;
  std::string dtype;     // of the weights; empty leaves them as they are
  std::string autocast;  // empty for none
  std::string optimizer = "adamw";
  bool inference = false;
  bool checkpointing = false;
  std::int64_t lora_rank = 0;
  bool expandable_segments = false;  // a setting of torch's allocator
  std::int64_t world_size = 1;       // the batch and all figures are each rank's
  std::string parallel;              // "ddp" or "fsdp2"; empty for one rank
};

// Whether weights of this dtype are frozen linear layers of fewer than 16 bits.
bool is_quantized(std::string_view dtype);

// The job with its names spelled one way ("BFloat16" is "bf16"). Throws InvalidInput.
JobOptions checked(JobOptions job);

// "7e9", "7B", "350 M". Throws InvalidInput.
std::int64_t parse_count(std::string_view text);

// A rank's weights, gradients and optimizer state alone. With LoRA, only the frozen weights.
BytesByKind floor_bytes(const JobOptions& job, std::int64_t parameters, std::int64_t trainable);

}  // namespace vramgov::estimate
