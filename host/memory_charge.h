#pragma once

#include <cstddef>

namespace berth {

// Host memory that the CPU's allocator does not hold, such as a cache. While this lives, the memory counts against the
// CPU's memory limit. Thread-safe.
class MemoryCharge {
 public:
  explicit MemoryCharge(size_t bytes);
  ~MemoryCharge();
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;

  // Of all that live.
  static size_t total();

 private:
  size_t bytes_;
};

// The physical memory that this process holds now.
size_t resident_bytes();

}  // namespace berth
