#include "estimate/search.h"

#include <algorithm>
#include <cmath>

namespace vramgov::estimate {
namespace {

// After so many guesses, halving the range bounds the number of runs.
constexpr int kGuesses = 6;

struct Change {
  std::string words;
  std::string options;
  bool is_exact;
  JobOptions job;
};

std::vector<Change> changes_to(const JobOptions& job, const Gpu& gpu, bool is_fragmented) {
  std::vector<Change> changes;
  const auto add = [&](bool applies, std::string words, std::string options, bool is_exact,
                       const auto& change) {
    if (!applies) return;
    changes.push_back({std::move(words), std::move(options), is_exact, job});
    change(changes.back().job);
  };
  const bool trains = !job.inference;
  const bool is_fp32 = job.dtype.empty() || job.dtype == "fp32";
  const bool is_adam = job.optimizer == "adam" || job.optimizer == "adamw";
  const std::string half = gpu.major >= 8 ? "bf16" : "fp16";
  add(is_fragmented && !job.expandable_segments, "expandable segments",
      "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", true,
      [](JobOptions& other) { other.expandable_segments = true; });
  add(trains && !job.checkpointing, "gradient checkpointing", "--checkpointing", true,
      [](JobOptions& other) { other.checkpointing = true; });
  add(job.parallel == "ddp" && job.dtype != "int8", "FSDP2", "--parallel fsdp2", true,
      [](JobOptions& other) { other.parallel = "fsdp2"; });
  const std::string fused = job.optimizer + "-fused";
  add(is_adam, "a fused optimizer", "-o " + fused, true,
      [&](JobOptions& other) { other.optimizer = fused; });
  add(trains && is_fp32 && job.autocast.empty(), "autocast to " + half, "--autocast " + half, false,
      [&](JobOptions& other) { other.autocast = half; });
  add(job.optimizer.starts_with("adam"), "8-bit Adam", "-o 8-bit", false,
      [](JobOptions& other) { other.optimizer = "8-bit"; });
  add(is_fp32, half + " weights", "-d " + half, false,
      [&](JobOptions& other) { other.dtype = half; });
  add(trains && job.lora_rank == 0, "LoRA of rank 8", "--lora 8", false,
      [](JobOptions& other) { other.lora_rank = 8; });
  add((!trains || job.lora_rank > 0) && job.dtype != "int8" && job.parallel != "fsdp2",
      "int8 weights", "-d int8", false, [](JobOptions& other) { other.dtype = "int8"; });
  return changes;
}

Remedy accumulated(const JobOptions& job, Bytes needed_bytes) {
  const std::string batch = std::to_string(job.batch_size);
  const std::string times = std::to_string(job.accumulation);
  return {times + " accumulated batches of " + batch, "-b " + batch + " --accumulation " + times,
          true, needed_bytes};
}

// Gradients stay through the later forward passes, so the largest batch may be too large.
std::optional<Remedy> accumulate(const JobOptions& job, std::int64_t largest_batch,
                                 const Evaluate& run) {
  for (std::int64_t size = largest_batch; size >= 1; size = std::min(size - 1, size * 3 / 4)) {
    JobOptions split = job;
    const std::int64_t pieces = (job.batch_size + size - 1) / size;
    size = split.batch_size = (job.batch_size + pieces - 1) / pieces;
    split.accumulation = pieces * job.accumulation;
    if (split.accumulation > kMaxAccumulation) break;
    if (const auto answer = run(split); answer && answer->fits == true) {
      return accumulated(split, answer->needed_bytes);
    }
  }
  return std::nullopt;
}

// The total alone is flat for as long as the optimizer's step is the peak.
bool take_the_same(const Answer& one, const Answer& other) {
  return one.needed_bytes == other.needed_bytes && one.breakdown.most == other.breakdown.most;
}

}  // namespace

Largest largest_batch(const JobOptions& job, const Answer& asked, const Gpu& gpu, int exact_up_to,
                      const Evaluate& run) {
  const BytesByKind& most = asked.breakdown.most;
  const auto of = [&](Kind kind) { return most[static_cast<int>(kind)]; };
  if (of(Kind::kParameters) + of(Kind::kOptimizerState) > gpu.usable_bytes) return {.size = 0};
  if (!asked.fits) return {};

  std::int64_t fits = asked.fits == true ? job.batch_size : 0;
  std::int64_t fails = asked.fits == true ? kMaxBatchSize + 1 : job.batch_size;
  // Memory is flat while the optimizer's step is the peak, and then grows by about this a sample.
  const double least_slope = std::max(1.0, 1.0 * of(Kind::kActivations) / job.batch_size);
  double slope = least_slope;
  std::int64_t last_size = job.batch_size;
  Bytes last_bytes = asked.needed_bytes;
  Answer plateau = asked;
  std::int64_t plateau_size = job.batch_size;
  bool met_a_gap = false;
  for (int tries = 0; fails - fits > std::max<std::int64_t>(1, fits / exact_up_to); ++tries) {
    double guess = last_size + std::floor((gpu.usable_bytes - last_bytes) / slope);
    if (tries >= kGuesses || last_bytes == 0) {
      guess = std::min(2.0 * fits + 1, fits + (fails - fits) / 2.0);
    }
    JobOptions other = job;
    // A guess right beside what is known would not close the range.
    const std::int64_t least_move = std::max<std::int64_t>(1, fits / exact_up_to);
    other.batch_size =
        std::max<double>(fits + least_move, std::min<double>(guess, fails - least_move));
    const std::optional<Answer> answer = run(other);
    (answer && answer->fits == true ? fits : fails) = other.batch_size;
    met_a_gap |= answer && !answer->fits;
    if (answer && answer->fits == true) {
      if (!take_the_same(*answer, plateau)) {
        plateau = *answer;
        plateau_size = fits;
      } else if (2 * fits > 3 * plateau_size) {
        return {.size = {}, .stops_growing = true};
      }
    }
    const Bytes bytes = answer ? answer->needed_bytes : 0;
    if (answer && std::abs(other.batch_size - last_size) > last_size / 8) {
      slope = std::max(least_slope, 1.0 * (bytes - last_bytes) / (other.batch_size - last_size));
    }
    last_size = other.batch_size;
    last_bytes = bytes;
  }
  if (fits == 0 && met_a_gap) return {};
  return {.size = fits};
}

std::vector<Remedy> remedies(const JobOptions& job, const Answer& asked, const Gpu& gpu,
                             const Model& model, std::int64_t largest_batch, const Evaluate& run) {
  std::vector<Remedy> found;
  if (asked.as_run.fits == true) {
    found.push_back({"dropping the model's outputs before the backward pass", "", true,
                     asked.as_run.smallest_bytes});
  }
  if (const auto remedy = job.inference ? std::nullopt : accumulate(job, largest_batch, run)) {
    found.push_back(*remedy);
  }
  const Bytes allocated_bytes = asked.outputs_kept.value_or(asked.as_run).peaks.allocated_bytes;
  const bool is_fragmented =
      allocated_bytes + asked.context_bytes + asked.cudnn_bytes + asked.nccl_bytes <
      gpu.usable_bytes;
  for (const Change& change : changes_to(job, gpu, is_fragmented)) {
    // Weights that are left as they are may be narrower than fp32.
    JobOptions narrowest = change.job;
    if (narrowest.dtype.empty()) {
      const Bytes bytes = asked.breakdown.most[static_cast<int>(Kind::kParameters)];
      narrowest.dtype = bytes >= 4 * model.parameters ? "fp32" : "int8";
    }
    if (assess_floor(narrowest, model.parameters, model.trainable, gpu).fits == false) continue;
    if (const auto answer = run(change.job); answer && answer->fits == true) {
      found.push_back({change.words, change.options, change.is_exact, answer->needed_bytes});
    }
  }
  return found;
}

}  // namespace vramgov::estimate
