#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace berth::allocator {

// A mutex that is released by a plain store, which halves the atomic instructions that dominate a request's cost. In
// exchange nobody wakes a waiter: it yields, which outlasts an ordinary request, then naps through a call to the
// source.
class Lock {
 public:
  void lock() noexcept {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      wait();
    }
  }
  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void wait() noexcept {
    constexpr int kYields = 8;
    for (int yields = 0; held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire);) {
      if (yields < kYields) {
        ++yields;
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  std::atomic<bool> held_ = false;
};

}  // namespace berth::allocator
