// tensorflow_allocator_bench [--benchmark_...] [TRACE.csv ...]: Berth's allocator beside TensorFlow's own BFCAllocator,
// in one process. Neither touches the memory.
#include "../allocator_workloads.h"
#include "xla/tsl/framework/bfc_allocator.h"

namespace berth::bench {
namespace {

// Separate regions at rising addresses, as cudaMalloc gives them.
class SimulatedRegions final : public tsl::SubAllocator {
 public:
  SimulatedRegions() : SubAllocator({}, {}) {}
  void* Alloc(size_t /*alignment*/, size_t bytes, size_t* received) override {
    *received = bytes;
    return source_->map(nullptr, bytes);
  }
  void Free(void* /*region*/, size_t /*bytes*/) override {}
  bool SupportsCoalescing() const override { return false; }

 private:
  std::unique_ptr<MemorySource> source_ = simulated_memory_source();
};

template <bool Growth>
class TensorFlowHeap {
 public:
  explicit TensorFlowHeap(size_t limit)
      : allocator_(std::make_unique<SimulatedRegions>(), (Growth ? 8 * limit : limit) / 256 * 256, "bfc",
                   {.allow_growth = Growth, .allow_retry_on_failure = false, .garbage_collection = true}) {}
  void* get(size_t bytes) {
    void* memory = allocator_.AllocateRaw(Allocator::kAlignment, bytes, no_retry_);
    if (memory == nullptr && bytes > 0) throw OutOfMemory("TensorFlow's allocator is out of memory");
    return memory;
  }
  void put(void* memory) { allocator_.DeallocateRaw(memory); }

 private:
  tsl::BFCAllocator allocator_;
  tsl::AllocationAttributes no_retry_{false, false, nullptr};
};

}  // namespace
}  // namespace berth::bench

int main(int argc, char** argv) {
  using namespace berth::bench;
  return run(argc, argv, [](const std::vector<berth::Trace>& traces) {
    register_heap<SimulatedHeap<true>>("berth", traces);
    register_heap<SimulatedHeap<false>>("berth_no_growth", traces);
    register_heap<TensorFlowHeap<true>>("tensorflow", traces);
    register_heap<TensorFlowHeap<false>>("tensorflow_no_growth", traces);
  });
}
