#include "memory/sampler.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <tuple>
#include <utility>

namespace vramgov {
namespace {

constexpr double kShortestPauseSeconds = 0.008;
// Two readings still fall within a spike of 50 ms.
constexpr double kLongestPauseSeconds = 0.020;
// Where readings are dear, they are spaced to take about this share of one core.
constexpr double kCoreShare = 0.01;

}  // namespace

Sampler::Sampler(Read read)
    : read_(std::move(read)), mutex_({.in_child = [this] {
        // The child has no such thread, and destroying its condition variable would wait for it.
        std::ignore = worker_.release();
        opens_ = 0;
        low_bytes_ = previous_bytes_ = kUnlimited;
      }}) {}

void Sampler::open() {
  const std::lock_guard guard(mutex_);
  if (!worker_) {
    auto worker = std::make_unique<Worker>();
    worker->thread = start_background_thread([this, &self = *worker] { run(self); });
    worker_ = std::move(worker);
    low_bytes_ = previous_bytes_ = kUnlimited;
  }
  ++opens_;
}

void Sampler::close() {
  std::unique_lock<std::mutex> guard(mutex_);
  if (--opens_ <= 0) join(std::move(guard));
}

void Sampler::stop() { join(std::unique_lock<std::mutex>(mutex_)); }

void Sampler::join(std::unique_lock<std::mutex> guard) {
  opens_ = 0;
  const std::unique_ptr<Worker> worker = std::move(worker_);
  if (!worker) return;
  worker->stopping = true;
  guard.unlock();
  worker->wake.notify_one();
  worker->thread.join();
}

Supply Sampler::supply() {
  const std::lock_guard guard(mutex_);
  Supply supply = read_(false);
  supply.low_bytes = std::min(std::exchange(low_bytes_, kUnlimited), supply.now_bytes);
  previous_bytes_ = kUnlimited;
  return supply;
}

void Sampler::run(Worker& worker) {
  std::unique_lock<std::mutex> guard(mutex_);
  std::chrono::duration<double> pause(kShortestPauseSeconds);
  while (!worker.wake.wait_for(guard, pause, [&] { return worker.stopping; })) {
    const double start_seconds = thread_cpu_seconds();
    sample();
    pause = std::chrono::duration<double>(
        std::clamp((thread_cpu_seconds() - start_seconds) / kCoreShare, kShortestPauseSeconds,
                   kLongestPauseSeconds));
  }
}

// A dip counts once two readings in a row show it. One alone may be torn: its figures come from
// several counters, which our own allocations move at different moments.
void Sampler::sample() noexcept {
  try {
    const Bytes now_bytes = read_(true).now_bytes;
    low_bytes_ = std::min(low_bytes_, std::max(now_bytes, previous_bytes_));
    previous_bytes_ = now_bytes;
  } catch (const std::exception&) {
    previous_bytes_ = kUnlimited;
  }
}

}  // namespace vramgov
