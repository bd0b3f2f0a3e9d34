// Finds memory for a request: among the free chunks, then by mapping, then by moving free pages. Not thread-safe.
#pragma once

#include <map>

#include "allocator/chunks.h"

namespace berth::allocator {

struct Interval {
  uintptr_t begin = 0;
  uintptr_t end = 0;
};

size_t total_size(const std::vector<Interval>& intervals);
// The same addresses, as sorted intervals that do not touch.
std::vector<Interval> merged(std::vector<Interval> intervals);

// The mappings tile exactly the chunks that are not holes, and their sum is stats.reserved. It never grows past the
// limit less stats.outside.
class Pool {
 public:
  static constexpr size_t kMaxStreams = 1024;

  // Keeps the fields of `stats` that concern pages.
  Pool(std::unique_ptr<MemorySource> source, const AllocatorOptions& options, AllocatorStats& stats);
  ~Pool();

  uint16_t stream_index(Stream stream) { return stream == Stream::kDefault ? 0 : find_or_add(stream); }

  // `size` is a multiple of the alignment and within the limit. Both return null for lack of memory.
  Chunk* take(size_t size, uint16_t stream) {
    Chunk* chunk = chunks_.find(size, stream, kProbes);
    if (chunk == nullptr && pending_.empty()) chunk = chunks_.top(size, stream);
    if (chunk == nullptr) [[unlikely]] {
      chunk = make_room(size, stream);
      if (chunk == nullptr) return nullptr;
    }
    return chunks_.take(chunk, size);
  }
  Chunk* take_plain(size_t size, uint16_t stream);
  // Null unless those addresses are mapped, and free on the stream.
  Chunk* take_at(uintptr_t address, size_t size, uint16_t stream) {
    Chunk* chunk = chunks_.find_at(address, size, stream);
    return chunk != nullptr ? chunks_.take_part(chunk, address, address + size) : nullptr;
  }

  void give(Chunk* chunk) noexcept {
    if (chunk->pinned) [[unlikely]] {
      chunk->state = Chunk::kPinned;
      stats_.pinned += chunk->size;
    } else {
      chunks_.give(chunk);
    }
  }
  void give_after(Chunk* chunk, Stream stream) noexcept;

  // Both take merged intervals. The first makes them, and no others, the pinned addresses.
  void set_pinned(const std::vector<Interval>& intervals);
  // Whether all of these pinned addresses are mapped, and free on the stream.
  bool is_idle(const std::vector<Interval>& intervals, uint16_t stream) const;

  // Whether take() may move free pages.
  void set_moves_pages(bool moves) { moves_pages_ = moves; }

  void release_free_pages();
  void enforce_limit();
  void set_limit(size_t bytes);

  MemorySource& source() const { return *source_; }
  const Chunks& chunks() const { return chunks_; }
  bool can_remap() const { return !ranges_.empty(); }
  // Whether the source said no, within the limit, during the last request that needed memory from it.
  bool refused() const { return refused_; }

 private:
  // Looking at fewer chunks of a request's own bin wastes up to 20% on real traces; looking at more gains nothing.
  static constexpr size_t kProbes = 4;

  struct Mapping {
    size_t size;
    bool is_region;
  };
  struct Pending {
    Chunk* chunk;
    std::unique_ptr<Fence> fence;  // Null if making one failed: only a full wait frees the chunk.
  };
  // Where a request can go once the holes there are mapped, which takes `cost` bytes. No `first` means a new region.
  struct Window {
    Chunk* first = nullptr;
    size_t cost = 0;
  };

  uint16_t find_or_add(Stream stream);
  Chunk* find(size_t size, uint16_t stream, size_t probes) const;
  Chunk* make_room(size_t size, uint16_t stream);
  Chunk* borrow(size_t size, uint16_t stream);
  void collect_finished();
  void settle(uint16_t stream);

  size_t room() const;
  size_t mapping_size() const;
  size_t growth_step() const;
  Window cheapest_window(size_t size, uint16_t stream);
  Chunk* grow(size_t size, uint16_t stream);
  Chunk* add_region(size_t size, uint16_t stream);
  void map_whole_limit(uint16_t stream);
  size_t map_run(uintptr_t address, size_t size);
  uintptr_t map(uintptr_t address, size_t size);
  void unmap(uintptr_t begin, uintptr_t end) noexcept;

  std::vector<Interval> free_mappings(size_t wanted, Interval spared) const;
  bool make_room_under_limit(size_t cost, Interval spared);
  void release(std::vector<Interval> mappings);

  Chunks chunks_;
  std::vector<Pending> pending_;
  AllocatorStats& stats_;
  std::unique_ptr<MemorySource> source_;
  std::vector<Stream> streams_;
  std::map<uintptr_t, Mapping> mappings_;
  std::vector<Interval> ranges_;
  size_t page_;
  bool allow_growth_;
  bool mapped_whole_limit_ = false;
  bool moves_pages_ = true;
  bool refused_ = false;
};

}  // namespace berth::allocator
