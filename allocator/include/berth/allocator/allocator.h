// A best-fit allocator with coalescing (BFC), over the pages of one device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "berth/allocator/labels.h"
#include "berth/allocator/memory_source.h"
#include "berth/host/bytes.h"
#include "berth/host/error.h"

namespace berth {

// What a block is for. It affects reports only.
enum class MemoryUse : uint8_t { kOther, kParameters, kGradients, kOptimizer, kActivations, kScratch };
inline constexpr std::array<std::string_view, 6> kMemoryUseNames{"other",     "parameters",  "gradients",
                                                                 "optimizer", "activations", "scratch"};

// Does not own its memory: give it back exactly once, to the allocator that it came from.
struct Block {
  void* data = nullptr;
  void* handle = nullptr;
};

struct AllocatorOptions {
  std::string name = "host";  // For reports.
  // Covers the pool and what the source reports outside it. Zero means the source's capacity, which also caps it.
  size_t limit = 0;
  // If false, the whole limit is mapped at first use.
  bool allow_growth = true;
  // A new file that records every request from the first on, or empty for none. If unset, and BERTH_MEMORY_TRACE_DIR
  // names a folder, the file is made there.
  std::optional<std::string> trace_file;
};

// Sizes are in bytes, with blocks rounded up to Allocator::kAlignment.
struct AllocatorStats {
  size_t in_use = 0;
  size_t peak_in_use = 0;
  size_t reserved = 0;  // Mapped, whether in use or not.
  size_t peak_reserved = 0;
  size_t limit = 0;
  size_t outside = 0;  // Held by this process beside the pool, when last measured.
  size_t pinned = 0;   // Freed, but kept for a Pin.
  size_t largest_allocation = 0;
  std::array<size_t, kMemoryUseNames.size()> in_use_by{};  // Indexed by MemoryUse.
  uint64_t allocations = 0;
  uint64_t maps = 0;    // Calls to the source.
  uint64_t remaps = 0;  // Requests for which free pages had to move.
};

// The allocator is still usable afterwards, and every live block is as it was. With BERTH_MEMORY_DUMP=1 the message
// ends with Allocator::dump.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// A request succeeds whenever the mappings that live blocks touch, plus the request rounded up to whole mappings, fit
// under the limit and the source has the memory. Blocks never move. Thread-safe.
//
// A block belongs to the stream that it was allocated for, and may be freed as soon as its last use has been issued
// there. A stream must stay valid until its blocks are freed and release_cached_memory has been called.
class Allocator {
 public:
  static constexpr size_t kAlignment = 256;

  // Takes no memory until the first request.
  explicit Allocator(std::unique_ptr<MemorySource> source, AllocatorOptions options = {});
  // Waits for the device and gives everything back, live blocks too.
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  // Zero bytes give an empty block. Throws OutOfMemory.
  Block allocate(size_t bytes, MemoryUse use = MemoryUse::kOther, Stream stream = Stream::kDefault);
  // Tries just as hard, but writes no report.
  std::optional<Block> try_allocate(size_t bytes, MemoryUse use = MemoryUse::kOther, Stream stream = Stream::kDefault);
  // Gives up rather than call for relief.
  std::optional<Block> allocate_if_free(size_t bytes, MemoryUse use = MemoryUse::kOther,
                                        Stream stream = Stream::kDefault);
  // A block in a plain region of its own, for libraries that cannot take remappable memory, as in collectives.
  Block allocate_plain(size_t bytes, MemoryUse use = MemoryUse::kOther, Stream stream = Stream::kDefault);

  // Before allocate or try_allocate gives up, it calls `relief`, without holding any lock, and tries again for as long
  // as that returns true. `relief` may free blocks.
  using Relief = bool (*)(Allocator&);
  void set_relief(Relief relief);

  // Makes no call to the source.
  void deallocate(Block block) noexcept;
  // For a block that a second stream used too. It is not reused until that stream's work so far is done.
  void deallocate(Block block, Stream also_used_on) noexcept;

  // Waits for the device, then gives back every page that no block touches.
  void release_cached_memory();
  // Measures the memory outside the pool, which is otherwise done only when the pool changes size, and gives back free
  // pages if the total is over the limit.
  void enforce_limit();
  // Replaces AllocatorOptions::limit, and enforces it. Live blocks stay, even if they exceed it.
  void set_limit(size_t bytes);

  // For testing recovery: the nth request from now, counting from 1, and all later ones find no memory. Zero ends that.
  void inject_failures_from(uint64_t nth);

  AllocatorStats stats() const;
  void reset_peaks();
  // Every bin, the blocks in use by size and a map of the pool, in TensorFlow's layout.
  std::string dump() const;

 private:
  friend class Pin;
  struct State;
  std::unique_ptr<State> state_;
};

// The addresses that some work used for its temporaries, so that the work can be replayed. Until `close`, it notes
// every block that its thread allocates on its stream. These are reused among themselves as usual, so a capture needs
// no more memory than the plain work.
//
// The memory is needed only during a replay, so a thread's pins may overlap, and its other work borrows their memory
// once it has taken a little beside them. Other threads do so only if a request would fail. The allocator outlives its
// pins.
class Pin {
 public:
  explicit Pin(Allocator& allocator, Stream stream = Stream::kDefault);
  ~Pin();
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  void close();
  // For work that makes its requests anew each time, and needs no try_lock(). Until `close`, a request gets the address
  // that it had the last time that the same sizes were requested in this order, if that is free. A block that was still
  // in use at `close` is kept apart from the temporaries from then on.
  void reopen();

  // Goes around the issuing of each replay. False if some of the addresses are in use, locked or no longer mapped.
  bool try_lock();
  void unlock();

 private:
  Allocator::State& state_;
};

}  // namespace berth
