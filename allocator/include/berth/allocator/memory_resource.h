#pragma once

#include <memory_resource>
#include <mutex>
#include <unordered_map>

#include "berth/allocator/allocator.h"

namespace berth {

// An allocator as raw pointers. It never touches the memory, so it serves device pointers as well as std::pmr
// containers on the host. Thread-safe. Throws OutOfMemory. The allocator outlives it, and gets back what is left at its
// end.
class MemoryResource final : public std::pmr::memory_resource {
 public:
  explicit MemoryResource(Allocator& allocator, MemoryUse use = MemoryUse::kOther, Stream stream = Stream::kDefault)
      : allocator_(allocator), use_(use), stream_(stream) {}
  ~MemoryResource() override;

 private:
  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* pointer, size_t bytes, size_t alignment) override;
  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override { return this == &other; }

  Allocator& allocator_;
  MemoryUse use_;
  Stream stream_;
  std::mutex mutex_;
  std::unordered_map<void*, Block> blocks_;
};

}  // namespace berth
