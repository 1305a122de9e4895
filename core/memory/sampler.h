// Watching a device between steps.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <thread>

#include "base/readings.h"
#include "os/process.h"

namespace vramgov {

// Keeps the low-water mark of a device's supply, on a thread that runs while the sampler is open.
// Thread-safe. In a forked child it is closed.
class Sampler {
 public:
  // Never called twice at once. A background reading needs only `now_bytes`; if it throws, it is
  // skipped.
  using Read = std::function<Supply(bool background)>;

  explicit Sampler(Read read);
  ~Sampler() { stop(); }

  // Counted.
  void open();
  void close();
  // Closes it, however often it was opened.
  void stop();

  // A fresh reading, with the low-water mark since the previous one.
  Supply supply();

 private:
  struct Worker {
    std::thread thread;
    std::condition_variable wake;
    bool stopping = false;
  };

  void run(Worker& worker);
  void sample() noexcept;
  void join(std::unique_lock<std::mutex> guard);

  Read read_;
  std::unique_ptr<Worker> worker_;
  int opens_ = 0;
  Bytes low_bytes_ = kUnlimited;
  Bytes previous_bytes_ = kUnlimited;
  ForkSafeMutex mutex_;
};

}  // namespace vramgov
