#include "berth/allocator/allocator.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "allocator/explain.h"
#include "allocator/lock.h"
#include "allocator/pins.h"
#include "allocator/trace/trace_writer.h"

namespace berth {

using allocator::Chunk;
using allocator::Interval;

// Every member but `relief` is used only under the mutex.
struct Allocator::State {
  static constexpr uint64_t kNever = UINT64_MAX;

  State(std::unique_ptr<MemorySource> source, AllocatorOptions given)
      : pool(std::move(source), given, stats), options(std::move(given)), poison(pool.source().is_host_memory()) {}

  // The block is empty for lack of memory.
  template <Chunk* (allocator::Pool::*Take)(size_t, uint16_t) = &allocator::Pool::take>
  Block allocate(size_t bytes, MemoryUse use, Stream stream, bool at_any_cost = false) {
    if (bytes > stats.limit) return {};
    if (watched && !admit(bytes)) return {};
    pool.set_moves_pages(at_any_cost || !spares_pages());
    const size_t size = allocator::round_up(bytes, kAlignment);
    const uint16_t index = pool.stream_index(stream);
    Chunk* chunk = watched && Take == &allocator::Pool::take ? pins.take_again(size, index) : nullptr;
    if (chunk == nullptr) chunk = (pool.*Take)(size, index);
    if (chunk == nullptr && pins.give_way()) chunk = (pool.*Take)(size, index);
    if (chunk == nullptr) return {};

    chunk->use = use;
    stats.in_use += size;
    stats.in_use_by[static_cast<size_t>(use)] += size;
    stats.peak_in_use = std::max(stats.peak_in_use, stats.in_use);
    stats.largest_allocation = std::max(stats.largest_allocation, size);
    ++stats.allocations;
    if (watched) note_allocation(*chunk, bytes);

    void* data = reinterpret_cast<void*>(chunk->address);
    if (poison) ASAN_UNPOISON_MEMORY_REGION(data, bytes);
    return {data, chunk};
  }

  // Work whose pages move gets other addresses next time, so relief comes first. On the host, moving them is cheap.
  bool spares_pages() const { return watched && !pool.source().is_host_memory() && pins.is_open_here(); }

  Chunk* end_use(Block block) noexcept {
    auto* chunk = static_cast<Chunk*>(block.handle);
    stats.in_use -= chunk->size;
    stats.in_use_by[static_cast<size_t>(chunk->use)] -= chunk->size;
    if (watched) note_free(*chunk);
    if (poison) ASAN_POISON_MEMORY_REGION(block.data, chunk->size);
    return chunk;
  }

  [[noreturn, gnu::noinline]] void fail(size_t bytes, MemoryUse use) {
    stats.outside = pool.source().outside_bytes();
    if (trace) trace->flush();
    std::string report =
        allocator::explain_failure(pool, stats, options.name, bytes, use, stats.allocations >= failing_from);
    if (const char* wanted = std::getenv("BERTH_MEMORY_DUMP"); wanted != nullptr && std::string_view(wanted) == "1") {
      report += "\n" + allocator::dump(pool, stats, options.name);
    }
    throw OutOfMemory(report);
  }

  // Runs before a request has changed anything. A trace that cannot be written is reported once, and dropped.
  [[gnu::noinline]] bool admit(size_t bytes) {
    if (!std::exchange(trace_opened, true)) trace = allocator::TraceWriter::open(options);
    if (auto writer = std::move(trace)) {
      writer->check();
      trace = std::move(writer);
    }
    pins.before_request(bytes);
    watched = trace != nullptr || !pins.empty() || failing_from != kNever;
    return stats.allocations < failing_from;
  }

  [[gnu::noinline]] void note_allocation(Chunk& chunk, size_t bytes) {
    pins.note(chunk);
    if (trace) trace->allocated(chunk, bytes);
  }

  [[gnu::noinline]] void note_free(const Chunk& chunk) noexcept {
    pins.note_free(chunk);
    if (trace) trace->freed(chunk);
  }

  void set_poisoned(const std::vector<Interval>& intervals, bool poisoned) const {
    if (!poison) return;
    for (const auto& [begin, end] : intervals) {
      void* data = reinterpret_cast<void*>(begin);
      ASAN_UNPOISON_MEMORY_REGION(data, end - begin);
      if (poisoned) ASAN_POISON_MEMORY_REGION(data, end - begin);
    }
  }

  std::atomic<Relief> relief = nullptr;
  allocator::Lock mutex;
  AllocatorStats stats;
  allocator::Pool pool;
  AllocatorOptions options;
  bool poison;                     // Under AddressSanitizer, every byte that was not asked for is out of bounds.
  bool watched = true;             // False only if there is certainly no trace, pin or injected failure.
  uint64_t failing_from = kNever;  // A count of allocations.
  bool trace_opened = false;
  std::unique_ptr<allocator::TraceWriter> trace;
  allocator::Pins pins{pool, stats};
};

Allocator::Allocator(std::unique_ptr<MemorySource> source, AllocatorOptions options)
    : state_(std::make_unique<State>(std::move(source), std::move(options))) {}

Allocator::~Allocator() = default;

[[gnu::flatten]] Block Allocator::allocate(size_t bytes, MemoryUse use, Stream stream) {
  if (const std::optional<Block> block = try_allocate(bytes, use, stream)) return *block;
  const std::lock_guard lock(state_->mutex);
  state_->fail(bytes, use);
}

std::optional<Block> Allocator::try_allocate(size_t bytes, MemoryUse use, Stream stream) {
  while (true) {
    if (const std::optional<Block> block = allocate_if_free(bytes, use, stream)) return block;
    const Relief relief = state_->relief;
    if (relief == nullptr || !relief(*this)) break;
  }
  const std::lock_guard lock(state_->mutex);
  const Block block = state_->spares_pages() ? state_->allocate(bytes, use, stream, /*at_any_cost=*/true) : Block();
  return block.handle != nullptr ? std::optional(block) : std::nullopt;
}

std::optional<Block> Allocator::allocate_if_free(size_t bytes, MemoryUse use, Stream stream) {
  if (bytes == 0) return Block{};
  const std::lock_guard lock(state_->mutex);
  const Block block = state_->allocate(bytes, use, stream);
  return block.handle != nullptr ? std::optional(block) : std::nullopt;
}

void Allocator::set_relief(Relief relief) { state_->relief = relief; }

Block Allocator::allocate_plain(size_t bytes, MemoryUse use, Stream stream) {
  if (bytes == 0) return {};
  const std::lock_guard lock(state_->mutex);
  const Block block = state_->allocate<&allocator::Pool::take_plain>(bytes, use, stream);
  if (block.handle == nullptr) state_->fail(bytes, use);
  return block;
}

[[gnu::flatten]] void Allocator::deallocate(Block block) noexcept {
  if (block.handle == nullptr) return;
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  state.pool.give(state.end_use(block));
}

void Allocator::deallocate(Block block, Stream also_used_on) noexcept {
  if (block.handle == nullptr) return;
  const std::lock_guard lock(state_->mutex);
  state_->pool.give_after(state_->end_use(block), also_used_on);
}

void Allocator::release_cached_memory() {
  const std::lock_guard lock(state_->mutex);
  state_->pins.give_way();
  state_->pool.release_free_pages();
}

void Allocator::enforce_limit() {
  const std::lock_guard lock(state_->mutex);
  const AllocatorStats& stats = state_->stats;
  do {
    state_->pool.enforce_limit();
  } while (stats.reserved + stats.outside > stats.limit && state_->pins.give_way());
}

void Allocator::set_limit(size_t bytes) {
  {
    const std::lock_guard lock(state_->mutex);
    state_->pool.set_limit(bytes);
  }
  enforce_limit();
}

void Allocator::inject_failures_from(uint64_t nth) {
  const std::lock_guard lock(state_->mutex);
  state_->failing_from = nth == 0 ? State::kNever : state_->stats.allocations + nth - 1;
  state_->watched = true;
}

AllocatorStats Allocator::stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stats;
}

void Allocator::reset_peaks() {
  const std::lock_guard lock(state_->mutex);
  AllocatorStats& stats = state_->stats;
  stats.peak_in_use = stats.in_use;
  stats.peak_reserved = stats.reserved;
  stats.largest_allocation = 0;
}

std::string Allocator::dump() const {
  const std::lock_guard lock(state_->mutex);
  return allocator::dump(state_->pool, state_->stats, state_->options.name);
}

Pin::Pin(Allocator& allocator, Stream stream) : state_(*allocator.state_) {
  const std::lock_guard lock(state_.mutex);
  state_.pins.open(this, state_.pool.stream_index(stream));
  state_.watched = true;
}

Pin::~Pin() {
  const std::lock_guard lock(state_.mutex);
  state_.pins.erase(this);
}

void Pin::close() {
  const std::lock_guard lock(state_.mutex);
  state_.pins.close(this);
}

void Pin::reopen() {
  const std::lock_guard lock(state_.mutex);
  state_.pins.reopen(this);
}

bool Pin::try_lock() {
  const std::lock_guard lock(state_.mutex);
  const allocator::Pins::Addresses* addresses = state_.pins.try_lock(this);
  if (addresses != nullptr) state_.set_poisoned(addresses->intervals, false);
  return addresses != nullptr;
}

void Pin::unlock() {
  const std::lock_guard lock(state_.mutex);
  state_.set_poisoned(state_.pins.unlock(this).intervals, true);
}

}  // namespace berth
