#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace vramgov {

// For a lock that is taken at every allocation and is nearly always free. Releasing it is a plain
// store, so nobody is woken: a thread that has to wait for long looks again now and then.
class SpinLock {
 public:
  void lock() noexcept {
    while (is_held_.exchange(true, std::memory_order_acquire)) wait();
  }
  void unlock() noexcept { is_held_.store(false, std::memory_order_release); }

 private:
  void wait() const noexcept {
    constexpr int kYields = 50;
    for (int looks = 0; is_held_.load(std::memory_order_relaxed);) {
      if (looks < kYields) {
        ++looks;
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
  }

  std::atomic<bool> is_held_ = false;
};

}  // namespace vramgov
