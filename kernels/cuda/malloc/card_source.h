// A card's memory, for a pool that serves another program's streams. Not thread-safe.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <span>
#include <vector>

#include "berth/allocator/memory_source.h"
#include "kernels/cuda/device/context.h"

namespace berth::kernels::cuda {

class CardSource;

// What the sources of one process know of each other.
struct OpenCards {
  std::vector<CardSource*> sources;
  int captures = 0;  // Under way, on any card.
};

// The pool wanted to wait for the card or for a stream, which would have ended a graph's capture.
class CaptureConflict : public Error {
 public:
  CaptureConflict() : Error("a CUDA graph is being captured") {}
};

// The program may create any number of streams, and destroy each once its blocks are freed. So the pool sees numbered
// slots instead: a stream holds a slot while it has live blocks, and leaves an event there for the slot's next holder.
// Slot 0 always belongs to the default stream.
class CardSource final : public MemorySource {
 public:
  // Makes this card and the open ones accessible to each other, or throws InvalidArgument if they cannot be.
  // `cards` outlives it, and the caller adds it to them.
  CardSource(int ordinal, OpenCards& cards);

  // Each block takes its stream's slot once, and leaves it once.
  Stream take_slot(cudaStream_t stream);
  void leave_slot(Stream slot) noexcept;
  // Returns a value that stands for all of `streams` in the next call of fence().
  Stream all_of(std::span<const cudaStream_t> streams) noexcept;
  bool is_capturing(cudaStream_t stream) const;

  size_t capacity() const override { return memory_->capacity(); }
  Paging paging() const override { return memory_->paging(); }
  void* reserve(size_t bytes) override { return memory_->reserve(bytes); }
  void unreserve(void* address, size_t bytes) noexcept override { memory_->unreserve(address, bytes); }
  void* map(void* address, size_t bytes) override;
  void unmap(void* address, size_t bytes) noexcept override;
  // These two throw CaptureConflict. The second waits for all open cards, since any of them may use this one's memory.
  std::unique_ptr<Fence> fence(Stream slot) override;
  void synchronize() override;
  size_t outside_bytes() override { return memory_->outside_bytes(); }
  Occupancy occupancy() override { return memory_->occupancy(); }

 private:
  class Events;

  struct Slot {
    cudaStream_t stream = nullptr;  // Its holder. With no blocks, this is the last one, which may no longer exist.
    size_t blocks = 0;
    std::shared_ptr<Fence> last_work;  // Of the last holder.
    bool needs_full_wait = false;      // That event could not be recorded.
  };

  size_t find_slot(cudaStream_t stream);
  std::shared_ptr<Fence> record(cudaStream_t stream) const;
  std::vector<std::shared_ptr<Fence>> record_on_any_card(std::span<const cudaStream_t> streams) const;
  void allow_access(int peer, void* address, size_t bytes) const;

  int ordinal_;
  OpenCards& cards_;
  Context context_;
  std::unique_ptr<MemorySource> memory_;
  std::vector<Slot> slots_{{.blocks = 1}};
  std::span<const cudaStream_t> named_together_;
  std::map<void*, size_t> mappings_;  // Without plain regions, whose peer access the program enables itself.
};

}  // namespace berth::kernels::cuda
