// The memory of the CUDA graphs that share one pool id. Not thread-safe.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <vector>

#include "berth/allocator/allocator.h"

namespace berth::kernels::cuda {

// A replay writes to every address that its capture used, on any stream and at any later time. So the pool takes new
// plain regions from the card's allocator, which no other work has used, and keeps them until it is destroyed. Within
// those, each stream reuses only what it freed itself, so the order of a capture holds in its replays.
class GraphPool {
 public:
  explicit GraphPool(Allocator& card) : card_(card) {}
  // No replay may still be running.
  ~GraphPool();
  GraphPool(const GraphPool&) = delete;
  GraphPool& operator=(const GraphPool&) = delete;

  // Throws what the card's allocator throws.
  Block allocate(size_t bytes, cudaStream_t stream);
  // A block that other streams used too is never reused, since nothing in a graph would wait for them.
  void deallocate(Block block, cudaStream_t stream, bool had_other_streams);

  void add_graph() { ++graphs_; }
  // False if it had none.
  bool remove_graph();
  bool has_graphs() const { return graphs_ > 0; }
  bool is_unused() const { return graphs_ == 0 && blocks_ == 0; }

 private:
  class Regions;

  Allocator& card_;
  std::vector<Block> regions_;
  std::map<cudaStream_t, Allocator> by_stream_;
  size_t request_ = 0;  // The bytes of the one that is being served.
  size_t graphs_ = 0;
  size_t blocks_ = 0;
};

}  // namespace berth::kernels::cuda
