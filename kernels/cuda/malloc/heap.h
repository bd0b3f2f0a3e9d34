// The state behind berth/allocator/c_api.h, which documents each call. These throw instead of returning a status.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "berth/allocator/c_api.h"
#include "kernels/cuda/malloc/card_source.h"
#include "kernels/cuda/malloc/graph_pool.h"

namespace berth::kernels::cuda {

// Thread-safe, under one mutex.
class Heap {
 public:
  using PoolId = std::pair<uint64_t, uint64_t>;
  using StreamFilter = std::function<bool(cudaStream_t)>;

  struct Options {
    double fraction = 1;
    size_t limit = SIZE_MAX;
    bool allow_growth = true;

    bool operator==(const Options&) const = default;
  };

  // It is never destroyed, since frameworks free memory while the process ends.
  static Heap& of_process();

  void configure(const Options& options);
  void* allocate(size_t bytes, int device, cudaStream_t stream);
  void deallocate(void* pointer);
  void record_stream(void* pointer, cudaStream_t stream);
  void empty_cache();

  void begin_pool(int device, PoolId id, StreamFilter covers);
  void end_pool(int device, PoolId id);
  void release_pool(int device, PoolId id);

  AllocatorStats stats(int device);
  void reset_peaks(int device);

 private:
  struct Card {
    std::string name;
    CardSource* source = nullptr;  // Owned by the allocator.
    std::unique_ptr<Allocator> allocator;
    std::map<PoolId, GraphPool> pools;
    std::chrono::steady_clock::time_point limit_checked;
  };
  struct Capture {
    Card* card;
    PoolId id;
    StreamFilter covers;
  };
  struct Allocation {
    Block block;
    Card* card = nullptr;
    cudaStream_t stream = nullptr;
    Stream slot = Stream::kDefault;
    GraphPool* pool = nullptr;  // If it came from one. It then has no slot.
    std::vector<cudaStream_t> other_streams;
  };

  Card& open(int device);
  Allocation take(size_t bytes, Card& card, cudaStream_t stream);
  Block take_from_card(size_t bytes, Card& card, Stream slot);
  void drop_unused_pools(Card& card);

  std::mutex mutex_;
  Options options_;
  OpenCards open_cards_;
  std::map<int, Card> cards_;
  std::vector<Capture> captures_;  // The latest is first.
  std::unordered_map<void*, Allocation> allocations_;
};

// Runs a call of the C interface, and keeps the message of its failure for berth_last_error().
berth_status status_of(const std::function<void()>& call) noexcept;

}  // namespace berth::kernels::cuda
