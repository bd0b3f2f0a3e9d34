#include "berth/allocator/memory_source.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace berth {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Every ancestor's limit applies too. In a container only the ancestors may be visible.
size_t apply_cgroup_limits(size_t bytes, const std::string& mount, std::filesystem::path group, const char* file) {
  for (;; group = group.parent_path()) {
    if (size_t limit = 0; std::ifstream(mount + (group / file).string()) >> limit) bytes = std::min(bytes, limit);
    if (!group.has_relative_path()) return bytes;
  }
}

size_t host_capacity() {
  size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::string group = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) {
      bytes = apply_cgroup_limits(bytes, "/sys/fs/cgroup", group, "memory.max");
    } else if (line.find(":memory:") != std::string::npos) {
      bytes = apply_cgroup_limits(bytes, "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes");
    }
  }
  return bytes;
}

class HostMemory final : public MemorySource {
 public:
  size_t capacity() const override { return capacity_; }
  Paging paging() const override { return {.granularity = static_cast<size_t>(sysconf(_SC_PAGESIZE))}; }
  bool is_host_memory() const override { return true; }

  void* reserve(size_t bytes) override {
    void* padded = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (padded == MAP_FAILED) return nullptr;
    const size_t skipped = -reinterpret_cast<uintptr_t>(padded) % kHugePage;
    std::byte* start = static_cast<std::byte*>(padded) + skipped;
    if (skipped > 0) munmap(padded, skipped);
    munmap(start + bytes, kHugePage - skipped);
    madvise(start, bytes, MADV_HUGEPAGE);
    return start;
  }
  void unreserve(void* address, size_t bytes) noexcept override { munmap(address, bytes); }

  void* map(void* address, size_t bytes) override {
    if (address != nullptr) return mprotect(address, bytes, PROT_READ | PROT_WRITE) == 0 ? address : nullptr;
    void* region = reserve(bytes);
    if (region == nullptr) return nullptr;
    regions_.push_back(region);
    if (map(region, bytes) != nullptr) return region;
    unmap(region, bytes);
    return nullptr;
  }
  void unmap(void* address, size_t bytes) noexcept override {
    if (std::erase(regions_, address) > 0) return unreserve(address, bytes);
    madvise(address, bytes, MADV_DONTNEED);
    mprotect(address, bytes, PROT_NONE);
  }

 private:
  size_t capacity_ = host_capacity();
  std::vector<void*> regions_;
};

class SimulatedMemory final : public MemorySource {
 public:
  SimulatedMemory(size_t capacity, Paging paging) : capacity_(capacity), paging_(paging) {}

  size_t capacity() const override { return capacity_; }
  Paging paging() const override { return paging_; }

  void* reserve(size_t bytes) override {
    next_ += bytes;
    return reinterpret_cast<void*>(next_ - bytes);
  }
  void* map(void* address, size_t bytes) override { return address != nullptr ? address : reserve(bytes); }
  void unmap(void* /*address*/, size_t /*bytes*/) noexcept override {}

 private:
  size_t capacity_;
  Paging paging_;
  uintptr_t next_ = uintptr_t{1} << 52;  // Above what a process is given, so that a stray access faults.
};

}  // namespace

std::unique_ptr<MemorySource> host_memory_source() { return std::make_unique<HostMemory>(); }

std::unique_ptr<MemorySource> simulated_memory_source(size_t capacity, Paging paging) {
  return std::make_unique<SimulatedMemory>(capacity, paging);
}

}  // namespace berth
