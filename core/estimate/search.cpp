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

std::vector<Change> changes_to(const JobOptions& job, const Gpu& gpu, const Model& model,
                               bool is_fragmented) {
  std::vector<Change> changes;
  const auto add = [&](bool applies, std::string words, std::string options, bool is_exact,
                       const auto& change) {
    if (!applies) return;
    changes.push_back({std::move(words), std::move(options), is_exact, job});
    change(changes.back().job);
  };
  const bool trains = !job.inference;
  const bool is_fp32 = (job.dtype.empty() && !model.is_quantized) || job.dtype == "fp32";
  const bool is_adam = job.optimizer == "adam" || job.optimizer == "adamw";
  const bool is_narrow = is_quantized(job.dtype) || model.is_quantized;
  const bool is_mostly_linear = 2 * model.in_linear_layers > model.parameters;
  const std::string half = gpu.major >= 8 ? "bf16" : "fp16";
  add(is_fragmented && !job.expandable_segments, "expandable segments",
      "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", true,
      [](JobOptions& other) { other.expandable_segments = true; });
  // A BatchNorm that is recomputed updates its statistics twice.
  add(trains && !job.checkpointing, "gradient checkpointing", "--checkpointing",
      !model.has_batch_norm, [](JobOptions& other) { other.checkpointing = true; });
  add(job.parallel == "ddp" && !is_narrow, "FSDP2", "--parallel fsdp2", true,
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
  add(trains && job.lora_rank == 0 && is_mostly_linear, "LoRA of rank 8", "--lora 8", false,
      [](JobOptions& other) { other.lora_rank = 8; });
  const bool is_frozen = (!trains || job.lora_rank > 0) && job.parallel != "fsdp2";
  add(is_frozen && !is_narrow, "int8 weights", "-d int8", false,
      [](JobOptions& other) { other.dtype = "int8"; });
  add(is_frozen && job.dtype != "nf4" && !model.is_quantized, "4-bit weights", "-d nf4", false,
      [](JobOptions& other) { other.dtype = "nf4"; });
  return changes;
}

Remedy accumulated(const JobOptions& job, bool is_exact, Bytes needed_bytes) {
  const std::string batch = std::to_string(job.batch_size);
  const std::string times = std::to_string(job.accumulation);
  return {times + " accumulated batches of " + batch, "-b " + batch + " --accumulation " + times,
          is_exact, needed_bytes};
}

// The batches add up to the job's own. Gradients stay through the later forward passes, so the
// largest batch may be too large.
std::optional<Remedy> accumulate(const JobOptions& job, const Model& model,
                                 std::int64_t largest_batch, const Evaluate& run) {
  for (std::int64_t size = largest_batch; size >= 1; size = std::min(size - 1, size * 3 / 4)) {
    while (job.batch_size % size != 0) --size;
    JobOptions split = job;
    split.batch_size = size;
    split.accumulation = job.batch_size / size * job.accumulation;
    if (split.accumulation > kMaxAccumulation) break;
    if (const auto answer = run(split); answer && answer->fits == true) {
      const bool is_exact = !model.has_batch_norm && !model.pairs_samples;
      return accumulated(split, is_exact, answer->needed_bytes);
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
  const auto run_batch = [&, other = job](std::int64_t size) mutable {
    other.batch_size = size;
    return run(other);
  };
  return largest_size(job.batch_size, kMaxBatchSize, asked, gpu, exact_up_to, run_batch);
}

Largest largest_size(std::int64_t size, std::int64_t most, const Answer& asked, const Gpu& gpu,
                     int exact_up_to,
                     const std::function<std::optional<Answer>(std::int64_t)>& run) {
  const auto of = [&](Kind kind) { return asked.breakdown.most[static_cast<int>(kind)]; };
  if (of(Kind::kParameters) + of(Kind::kOptimizerState) > gpu.usable_bytes) return {.size = 0};
  if (!asked.fits) return {};

  std::int64_t fits = asked.fits == true ? size : 0;
  std::int64_t fails = asked.fits == true ? std::max(most, size) + 1 : size;
  // Memory is flat while the optimizer's step is the peak, and then grows by about this a sample.
  const double least_slope = std::max(1.0, 1.0 * of(Kind::kActivations) / size);
  double slope = least_slope;
  std::int64_t last_size = size;
  Bytes last_bytes = asked.needed_bytes;
  Answer plateau = asked;
  std::int64_t plateau_size = size;
  bool met_a_gap = false;
  for (int tries = 0; fails - fits > std::max<std::int64_t>(1, fits / exact_up_to); ++tries) {
    double guess = last_size + std::floor((gpu.usable_bytes - last_bytes) / slope);
    if (tries >= kGuesses || last_bytes == 0) {
      guess = std::min(2.0 * fits + 1, fits + (fails - fits) / 2.0);
    }
    // A guess right beside what is known would not close the range.
    const std::int64_t least_move = std::max<std::int64_t>(1, fits / exact_up_to);
    const std::int64_t highest = fails > most ? most : fails - least_move;
    const std::int64_t tried =
        std::min<double>(std::max<double>(fits + least_move, guess), std::max(highest, fits + 1));
    const std::optional<Answer> answer = run(tried);
    (answer && answer->fits == true ? fits : fails) = tried;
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
    if (answer && std::abs(tried - last_size) > last_size / 8) {
      slope = std::max(least_slope, 1.0 * (bytes - last_bytes) / (tried - last_size));
    }
    last_size = tried;
    last_bytes = bytes;
  }
  if (fits == 0 && met_a_gap) return {};
  return {.size = fits};
}

std::string changes_to_combine(const JobOptions& job, const Gpu& gpu, const Model& model) {
  std::string options;
  for (const Change& change : changes_to(job, gpu, model, false)) {
    const bool is_usual = change.job.checkpointing != job.checkpointing ||
                          change.job.lora_rank != job.lora_rank ||
                          (change.job.dtype == "nf4" && job.dtype != "nf4") ||
                          (change.job.dtype != job.dtype && job.lora_rank == 0 && !job.inference);
    if (is_usual) options += (options.empty() ? "" : " ") + change.options;
  }
  return options;
}

std::vector<Remedy> remedies(const JobOptions& job, const Answer& asked, const Gpu& gpu,
                             const Model& model, std::int64_t largest_batch, const Evaluate& run) {
  std::vector<Remedy> found;
  if (asked.as_run.fits == true) {
    found.push_back({"dropping the model's outputs before the backward pass", "", true,
                     asked.as_run.smallest_bytes});
  }
  if (const auto remedy =
          job.inference ? std::nullopt : accumulate(job, model, largest_batch, run)) {
    found.push_back(*remedy);
  }
  const Bytes allocated_bytes = asked.outputs_kept.value_or(asked.as_run).peaks.allocated_bytes;
  const bool is_fragmented =
      allocated_bytes + asked.context_bytes + asked.cudnn_bytes + asked.nccl_bytes <
      gpu.usable_bytes;
  for (const Change& change : changes_to(job, gpu, model, is_fragmented)) {
    // Weights that are left as they are may be narrower than fp32.
    JobOptions narrowest = change.job;
    if (narrowest.dtype.empty() || model.is_quantized) {
      const Bytes bytes = asked.breakdown.most[static_cast<int>(Kind::kParameters)];
      narrowest.dtype = bytes >= 4 * model.parameters ? "fp32" : "nf4";
    }
    if (assess_floor(narrowest, model.parameters, model.trainable, gpu).fits == false) continue;
    if (const auto answer = run(change.job); answer && answer->fits == true) {
      found.push_back({change.words, change.options, change.is_exact, answer->needed_bytes});
    }
  }
  return found;
}

}  // namespace vramgov::estimate
