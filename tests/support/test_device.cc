#include "tests/support/test_device.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "berth/allocator/memory_source.h"
#include "berth/host/error.h"
#include "placement/platform.h"
#include "tests/support/run_shared.h"

namespace berth::test {
namespace {

constexpr size_t kCapacity = size_t{2} << 30;
constexpr int kPoison = 0xFF;  // NaN in every floating dtype, and -1 as an integer.

// Invariant: outside run_until(), every mapping is closed to reads and writes.
class TestBackend : public kernels::Backend {
 public:
  TestBackend(int index, std::unique_ptr<kernels::Backend> cpu) : index_(index), cpu_(std::move(cpu)) {}

  std::unique_ptr<MemorySource> create_memory_source() override;
  DType fast_dtype() const override { return index_ == 0 ? DType::kBFloat16 : DType::kFloat16; }

  kernels::ScratchNeed scratch_need(const kernels::Kernel& kernel) override {
    if (is_shared(kernel)) return {};
    const kernels::ScratchNeed need = cpu_->scratch_need(kernel);
    return {need.least, index_ == 0 ? need.wanted : need.least};
  }

  // The second device takes the paths that need no optional kernel.
  kernels::Support support(const kernels::Kernel& kernel) override {
    return index_ == 0 ? cpu_->support(kernel) : kernels::Support();
  }

  void launch(const kernels::Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    enqueue(launching(kernel, scratch));
  }

  void upload(void* device, const void* host, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    enqueue(uploading(device, host, bytes));
  }

  bool has_side_stream() const override { return true; }

  void launch_on_side_stream(const kernels::Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    aside_.push_back(launching(kernel, scratch));
    ++counts_.asides;
  }

  void upload_on_side_stream(void* device, const void* host, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    aside_.push_back(uploading(device, host, bytes));
    ++counts_.asides;
  }

  void join() override {
    const std::lock_guard lock(mutex_);
    for (Work& work : std::exchange(aside_, {})) enqueue(std::move(work));
  }

  // Like a CUDA graph, it has the arguments of its making, and its joins are its own.
  std::unique_ptr<kernels::Graph> make_graph(std::span<const kernels::Command> commands) override {
    const std::lock_guard lock(mutex_);
    if (refuses_graphs_) throw DeviceError("an injected refusal");
    ++counts_.graphs;
    auto graph = std::make_unique<TestGraph>(*this);
    std::vector<Work> aside;
    for (const kernels::Command& command : commands) {
      if (command.kernel == nullptr) {
        for (Work& work : std::exchange(aside, {})) graph->nodes.push_back(std::move(work));
      } else {
        (command.aside ? aside : graph->nodes).push_back(deferred(*command.kernel, command.scratch));
      }
    }
    if (!aside.empty()) throw InvalidArgument("a graph does not join its work");
    return graph;
  }

  void download(void* host, const void* device, size_t bytes) override {
    const std::lock_guard lock(mutex_);
    ++counts_.downloads;
    if (bytes > 0) {
      require_mapped(device, bytes);
      queue_.emplace_back([=] { std::memcpy(host, device, bytes); });
    }
    run_until(0);
  }

  void synchronize() override {
    join();
    const std::lock_guard lock(mutex_);
    run_until(0);
  }

  void* map(void* address, size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (mappings_to_failure_ == 1) return nullptr;
    if (mappings_to_failure_ > 1) --mappings_to_failure_;
    void* memory = mmap(address, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | (address != nullptr ? MAP_FIXED : 0), -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    std::memset(memory, kPoison, bytes);
    mprotect(memory, bytes, PROT_NONE);
    mappings_[static_cast<char*>(memory)] = bytes;
    return memory;
  }

  // Does not wait, as a driver does not: queued work that uses the pages crashes. The addresses stay reserved.
  void unmap(void* address, size_t bytes) {
    const std::lock_guard lock(mutex_);
    mappings_.erase(static_cast<char*>(address));
    madvise(address, bytes, MADV_DONTNEED);
  }

  void fail_nth_launch(int n) {
    const std::lock_guard lock(mutex_);
    launches_to_failure_ = n;
  }
  void fail_mappings_from(int n) {
    const std::lock_guard lock(mutex_);
    mappings_to_failure_ = n;
  }
  void refuse_graphs(bool refuses) {
    const std::lock_guard lock(mutex_);
    refuses_graphs_ = refuses;
  }
  TestDeviceCounts counts() {
    const std::lock_guard lock(mutex_);
    counts_.queued = queue_.size() + aside_.size();
    return counts_;
  }

 private:
  using Work = std::function<void()>;

  struct TestGraph : kernels::Graph {
    explicit TestGraph(TestBackend& backend) : backend(backend) {}

    void launch() override {
      const std::lock_guard lock(backend.mutex_);
      backend.count_launch();
      ++backend.counts_.graph_launches;
      backend.enqueue([nodes = nodes] {
        for (const Work& work : nodes) work();
      });
    }

    TestBackend& backend;
    std::vector<Work> nodes;
  };

  void count_launch() {
    if (std::exchange(launches_to_failure_, std::max(launches_to_failure_ - 1, 0)) == 1) {
      throw DeviceError(fmt::format("/device:TEST:{}: an injected launch failure", index_));
    }
    ++counts_.launches;
  }

  Work deferred(const kernels::Kernel& kernel, std::span<std::byte> scratch) const {
    return [scratch, work = defer(kernel, *cpu_, scratch)] {
      if (!scratch.empty()) std::memset(scratch.data(), kPoison, scratch.size());
      work();
    };
  }

  Work launching(const kernels::Kernel& kernel, std::span<std::byte> scratch) {
    count_launch();
    return deferred(kernel, scratch);
  }

  Work uploading(void* device, const void* host, size_t bytes) {
    ++counts_.uploads;
    if (bytes == 0) return [] {};
    require_mapped(device, bytes);
    return [device, staged = std::string(static_cast<const char*>(host), bytes)] {
      std::memcpy(device, staged.data(), staged.size());
    };
  }

  void require_mapped(const void* device, size_t bytes) const {
    const char* begin = static_cast<const char*>(device);
    const char* covered = begin;
    for (const auto& [start, size] : mappings_) {
      if (start <= covered && covered < start + size) covered = start + size;
    }
    if (covered < begin + bytes) {
      throw DeviceError(fmt::format("/device:TEST:{}: the {} bytes at {} are not its memory", index_, bytes, device));
    }
  }

  void enqueue(std::function<void()> work) {
    queue_.push_back(std::move(work));
    const size_t depth = index_ == 0 ? 256 : 37;
    if (queue_.size() > depth) run_until(depth / 2);
  }

  // Runs the oldest work until `left` items remain.
  void run_until(size_t left) {
    if (queue_.size() <= left) return;
    protect(PROT_READ | PROT_WRITE);
    while (queue_.size() > left) {
      const std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      work();
    }
    protect(PROT_NONE);
  }

  // One call for each run of adjacent mappings.
  void protect(int access) const {
    for (auto it = mappings_.begin(); it != mappings_.end();) {
      char* const start = it->first;
      char* end = start;
      for (; it != mappings_.end() && it->first == end; ++it) end += it->second;
      mprotect(start, end - start, access);
    }
  }

  const int index_;
  const std::unique_ptr<kernels::Backend> cpu_;
  std::mutex mutex_;
  std::deque<Work> queue_;
  std::vector<Work> aside_;
  bool refuses_graphs_ = false;
  std::map<char*, size_t> mappings_;
  int launches_to_failure_ = 0;
  int mappings_to_failure_ = 0;
  TestDeviceCounts counts_;
};

// A device has one stream, so whatever waits on this fence is already behind it.
class TestFence : public Fence {
 public:
  explicit TestFence(TestBackend& backend) : backend_(backend), issued_(issued(backend.counts())) {}

  bool reached() override {
    const TestDeviceCounts now = backend_.counts();
    return issued(now) - now.queued >= issued_;
  }
  void hold_back(Stream /*stream*/) override {}

 private:
  static size_t issued(const TestDeviceCounts& counts) { return counts.launches + counts.uploads; }

  TestBackend& backend_;
  size_t issued_;
};

class TestSource : public MemorySource {
 public:
  explicit TestSource(TestBackend& backend) : backend_(backend) {}

  size_t capacity() const override { return kCapacity; }
  void* reserve(size_t bytes) override {
    void* range = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return range == MAP_FAILED ? nullptr : range;
  }
  void unreserve(void* address, size_t bytes) noexcept override { munmap(address, bytes); }
  void* map(void* address, size_t bytes) override { return backend_.map(address, bytes); }
  void unmap(void* address, size_t bytes) noexcept override { backend_.unmap(address, bytes); }
  std::unique_ptr<Fence> fence(Stream /*stream*/) override { return std::make_unique<TestFence>(backend_); }
  void synchronize() override { backend_.synchronize(); }

 private:
  TestBackend& backend_;
};

std::unique_ptr<MemorySource> TestBackend::create_memory_source() { return std::make_unique<TestSource>(*this); }

class TestPlatform : public kernels::Platform {
 public:
  std::string type() const override { return "TEST"; }
  std::vector<kernels::PhysicalDevice> discover() override {
    return {{.description = "device: 0, name: test device", .model = "test device", .total_memory = kCapacity},
            {.description = "device: 1, name: test device", .model = "test device", .total_memory = kCapacity}};
  }
  std::unique_ptr<kernels::Backend> open(int index) override {
    return std::make_unique<TestBackend>(index, cpu_->open(0));
  }

 private:
  std::unique_ptr<kernels::Platform> cpu_ = kernels::load_cpu_platform();
};

TestBackend& backend_of(const Device& device) { return dynamic_cast<TestBackend&>(device.backend()); }

}  // namespace

Device test_device(int index) {
  static std::once_flag registered;
  std::call_once(registered, [] { register_platform(std::make_unique<TestPlatform>()); });
  return Device(fmt::format("/test:{}", index));
}

void fail_nth_launch(const Device& device, int n) { backend_of(device).fail_nth_launch(n); }
void fail_mappings_from(const Device& device, int n) { backend_of(device).fail_mappings_from(n); }
void refuse_graphs(const Device& device, bool refuses) { backend_of(device).refuse_graphs(refuses); }
TestDeviceCounts counts(const Device& device) { return backend_of(device).counts(); }

}  // namespace berth::test
