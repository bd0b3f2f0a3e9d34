#include "kernels/cuda/malloc/graph_pool.h"

namespace berth::kernels::cuda {

// It has no limit, and throws rather than refuse a request, so its allocator never tries to give a region back.
class GraphPool::Regions final : public MemorySource {
 public:
  explicit Regions(GraphPool& pool) : pool_(pool) {}

  size_t capacity() const override { return kSimulatedCapacity; }
  Paging paging() const override { return {.granularity = kGpuPaging.granularity}; }

  void* map(void* /*address*/, size_t bytes) override {
    try {
      pool_.regions_.reserve(pool_.regions_.size() + 1);
      return pool_.regions_.emplace_back(pool_.card_.allocate_plain(bytes)).data;
    } catch (const Error&) {
      // The allocator first asks for more than the request needs, and then for just enough.
      if (bytes >= pool_.request_ + kGpuPaging.granularity) return nullptr;
      throw;
    }
  }
  void unmap(void* /*address*/, size_t /*bytes*/) noexcept override {}

 private:
  GraphPool& pool_;
};

GraphPool::~GraphPool() {
  for (const Block& region : regions_) card_.deallocate(region);
}

Block GraphPool::allocate(size_t bytes, cudaStream_t stream) {
  auto found = by_stream_.find(stream);
  if (found == by_stream_.end()) {
    const AllocatorOptions options{.name = "A graph's pool", .trace_file = ""};
    found = by_stream_.try_emplace(stream, std::make_unique<Regions>(*this), options).first;
  }
  request_ = bytes;
  const Block block = found->second.allocate(bytes);
  ++blocks_;
  return block;
}

void GraphPool::deallocate(Block block, cudaStream_t stream, bool had_other_streams) {
  if (!had_other_streams) by_stream_.at(stream).deallocate(block);
  --blocks_;
}

bool GraphPool::remove_graph() {
  if (graphs_ == 0) return false;
  --graphs_;
  return true;
}

}  // namespace berth::kernels::cuda
