#include "allocator/pool.h"

#include <fmt/core.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>

namespace berth::allocator {
namespace {

constexpr size_t kAll = SIZE_MAX;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargestLimit = Bins::kLargestChunk / 8;
// Remapping leaves holes, so an address range is this many times the limit. If it still runs out, the pool reserves
// another range.
constexpr size_t kAddressesPerByte = 4;

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

void sort_by_address(std::vector<Interval>& intervals) {
  std::sort(intervals.begin(), intervals.end(), [](Interval a, Interval b) { return a.begin < b.begin; });
}

// The first of the sorted, disjoint `intervals` that overlaps the chunk, clipped to it.
std::optional<Interval> first_overlap(const std::vector<Interval>& intervals, const Chunk& chunk) {
  const auto found =
      std::partition_point(intervals.begin(), intervals.end(), [&](Interval i) { return i.end <= chunk.address; });
  if (found == intervals.end() || found->begin >= chunk.end()) return std::nullopt;
  return Interval{std::max(found->begin, chunk.address), std::min(found->end, chunk.end())};
}

}  // namespace

size_t total_size(const std::vector<Interval>& intervals) {
  size_t total = 0;
  for (const Interval& interval : intervals) total += interval.end - interval.begin;
  return total;
}

std::vector<Interval> merged(std::vector<Interval> intervals) {
  sort_by_address(intervals);
  std::vector<Interval> result;
  for (const Interval& interval : intervals) {
    if (result.empty() || result.back().end < interval.begin) result.push_back(interval);
    result.back().end = std::max(result.back().end, interval.end);
  }
  return result;
}

Pool::Pool(std::unique_ptr<MemorySource> source, const AllocatorOptions& options, AllocatorStats& stats)
    : stats_(stats), source_(std::move(source)), allow_growth_(options.allow_growth) {
  if (source_ == nullptr) throw InvalidArgument("Allocator: the memory source is null");
  const auto [granularity, largest_mapping] = source_->paging();
  if (!std::has_single_bit(granularity) || granularity < Allocator::kAlignment || std::popcount(largest_mapping) > 1) {
    throw InvalidArgument(fmt::format("Allocator: mappings of {} to {} bytes; expected powers of two from 256 upwards",
                                      granularity, largest_mapping));
  }
  set_limit(options.limit);
  // A partly used page cannot move, so a small limit gets small pages where the source has them.
  page_ = std::max(granularity, std::min(std::bit_floor(stats_.limit / 2048), kHugePage));
  find_or_add(Stream::kDefault);
}

Pool::~Pool() {
  try {
    if (!mappings_.empty()) source_->synchronize();
  } catch (const Error&) {
    // A failed device runs no more work, so it is safe to unmap without waiting.
  }
  pending_.clear();
  unmap(0, UINTPTR_MAX);
  for (const Interval& range : ranges_) source_->unreserve(pointer(range.begin), range.end - range.begin);
}

uint16_t Pool::find_or_add(Stream stream) {
  const size_t index = std::find(streams_.begin(), streams_.end(), stream) - streams_.begin();
  if (index == kMaxStreams) throw InvalidArgument(fmt::format("Allocator: more than {} streams", kMaxStreams));
  if (index == streams_.size()) {
    chunks_.add_stream();
    streams_.push_back(stream);
  }
  return index;
}

Chunk* Pool::find(size_t size, uint16_t stream, size_t probes) const {
  Chunk* chunk = chunks_.find(size, stream, probes);
  return chunk != nullptr ? chunk : chunks_.top(size, stream);
}

// Tries the ways to find memory from the cheapest to the most costly, in time or in later fragmentation.
Chunk* Pool::make_room(size_t size, uint16_t stream) {
  collect_finished();
  if (Chunk* chunk = find(size, stream, kProbes)) return chunk;

  refused_ = false;
  enforce_limit();
  if (!allow_growth_ && !mapped_whole_limit_) {
    map_whole_limit(stream);
    if (Chunk* chunk = find(size, stream, kProbes)) return chunk;
  }
  if (Chunk* chunk = grow(size, stream)) return chunk;
  if (Chunk* chunk = find(size, stream, kAll)) return chunk;
  if (Chunk* chunk = borrow(size, stream)) return chunk;
  if (stats_.in_use + stats_.pinned + size > stats_.reserved + room()) return nullptr;

  settle(stream);
  if (Chunk* chunk = find(size, stream, kAll)) return chunk;
  if (!moves_pages_) return nullptr;
  const auto [first, cost] = cheapest_window(size, stream);
  const Interval window = first != nullptr ? Interval{first->address, first->address + size} : Interval{};
  const size_t reserved = stats_.reserved;
  if (!make_room_under_limit(cost, window)) return nullptr;
  // The device ran out of memory below the limit, so release this pool's own free pages to map them again.
  if (refused_) release(free_mappings(cost, window));
  stats_.remaps += stats_.reserved < reserved ? 1 : 0;
  return grow(size, stream);
}

Chunk* Pool::take_plain(size_t size, uint16_t stream) {
  refused_ = false;
  enforce_limit();
  const size_t cost = round_up(size, page_);
  if (cost > room()) {
    settle(stream);
    if (!make_room_under_limit(cost, {})) return nullptr;
  }
  Chunk* region = add_region(cost, stream);
  return region != nullptr ? chunks_.take(region, size) : nullptr;
}

// Takes memory that another stream freed, and makes `stream` wait on the device for that stream's work.
Chunk* Pool::borrow(size_t size, uint16_t stream) {
  for (size_t lender = 0; lender < streams_.size(); ++lender) {
    Chunk* chunk = lender == stream ? nullptr : find(size, lender, kAll);
    if (chunk == nullptr) continue;
    if (const auto fence = source_->fence(streams_[lender])) fence->hold_back(streams_[stream]);
    chunk = chunks_.take(chunk, size);
    chunk->stream = stream;
    return chunks_.give(chunk);
  }
  return nullptr;
}

void Pool::give_after(Chunk* chunk, Stream stream) noexcept {
  if (stream == streams_[chunk->stream]) return give(chunk);
  chunk->state = Chunk::kPending;
  try {
    pending_.push_back({chunk, nullptr});
    pending_.back().fence = source_->fence(stream);
    if (pending_.back().fence != nullptr) return;
    pending_.pop_back();
    give(chunk);
  } catch (const std::exception&) {
    // The chunk stays out of use, which is safe. A failed device is reported by the next call that can throw.
  }
}

void Pool::collect_finished() {
  for (size_t i = pending_.size(); i-- > 0;) {
    if (pending_[i].fence == nullptr || !pending_[i].fence->reached()) continue;
    give(pending_[i].chunk);
    std::swap(pending_[i], pending_.back());
    pending_.pop_back();
  }
}

// Waits for the device, frees the pending chunks and moves every free chunk to `stream`, so that all free neighbours
// are merged.
void Pool::settle(uint16_t stream) {
  if (streams_.size() == 1 && pending_.empty()) return;
  source_->synchronize();
  for (const Pending& pending : pending_) give(pending.chunk);
  pending_.clear();
  for (Chunk* chunk = chunks_.first(); chunk != chunks_.last(); chunk = chunk->next) {
    if (chunk->state == Chunk::kFree && chunk->stream != stream) chunk = chunks_.move_to_stream(chunk, stream);
  }
}

void Pool::set_pinned(const std::vector<Interval>& intervals) {
  stats_.pinned = 0;
  for (Chunk* chunk = chunks_.first(); chunk != chunks_.last(); chunk = chunk->next) {
    const bool live = chunk->state == Chunk::kInUse || chunk->state == Chunk::kPending;
    chunk->pinned = live && first_overlap(intervals, *chunk);
    if (chunk->state == Chunk::kPinned) chunk = chunks_.give(chunk);
  }
  for (Chunk* chunk = chunks_.first(); chunk != chunks_.last(); chunk = chunk->next) {
    const auto overlap = chunk->state == Chunk::kFree ? first_overlap(intervals, *chunk) : std::nullopt;
    if (!overlap) continue;
    chunk = chunks_.take_part(chunk, overlap->begin, overlap->end);
    chunk->pinned = true;
    give(chunk);
  }
}

bool Pool::is_idle(const std::vector<Interval>& intervals, uint16_t stream) const {
  size_t idle = 0;
  for (const Chunk* chunk = chunks_.first(); chunk != chunks_.last(); chunk = chunk->next) {
    if (chunk->state != Chunk::kPinned || chunk->stream != stream) continue;
    for (Chunk rest{.address = chunk->address, .size = chunk->size};
         const auto part = first_overlap(intervals, rest);) {
      idle += part->end - part->begin;
      if (part->end == chunk->end()) break;
      rest = {.address = part->end, .size = chunk->end() - part->end};
    }
  }
  return idle == total_size(intervals);
}

void Pool::release_free_pages() {
  settle(0);
  release(free_mappings(kAll, {}));
  mapped_whole_limit_ = false;
}

void Pool::enforce_limit() {
  stats_.outside = source_->outside_bytes();
  if (stats_.reserved + stats_.outside <= stats_.limit) return;
  settle(0);
  release(free_mappings(stats_.reserved + stats_.outside - stats_.limit, {}));
}

void Pool::set_limit(size_t bytes) {
  stats_.limit = std::min({bytes > 0 ? bytes : kAll, source_->capacity(), kLargestLimit});
  mapped_whole_limit_ = false;
}

size_t Pool::room() const { return (stats_.limit - std::min(stats_.limit, stats_.reserved + stats_.outside)) & -page_; }

// A call to map costs about the same at any size, so mappings grow with the pool, up to 0.4% of it.
size_t Pool::mapping_size() const {
  return std::max(page_, std::min(std::bit_floor(stats_.reserved / 256), source_->paging().largest_mapping));
}

// The host backs memory with a huge page only if all of it is mapped before the first touch.
size_t Pool::growth_step() const {
  return std::max(mapping_size(), std::min(std::bit_floor(stats_.limit / 64), kHugePage));
}

Pool::Window Pool::cheapest_window(size_t size, uint16_t stream) {
  Window best{.cost = round_up(size, page_)};
  for (Chunk* hole : chunks_.holes()) {
    Window window{.first = hole->prev->free_on(stream) ? hole->prev : hole};
    size_t missing = size;
    for (Chunk* c = window.first; missing > 0 && (c->state == Chunk::kHole || c->free_on(stream)); c = c->next) {
      const size_t part = std::min(missing, c->size);
      if (c->state == Chunk::kHole) window.cost += round_up(part, page_);
      missing -= part;
    }
    if (missing > 0) continue;
    if (best.first == nullptr ||
        std::pair(window.cost, window.first->address) < std::pair(best.cost, best.first->address)) {
      best = window;
    }
  }
  if (best.first != nullptr) return best;

  const size_t span = round_up(stats_.limit, page_) * kAddressesPerByte;
  if (const auto address = reinterpret_cast<uintptr_t>(source_->reserve(span))) {
    ranges_.push_back({address, address + span});
    chunks_.add_range(address, span);
    best.first = chunks_.holes().back();
  }
  return best;
}

// Maps the pages that the request still needs, if the limit allows, and returns a free chunk that is large enough.
Chunk* Pool::grow(size_t size, uint16_t stream) {
  auto [chunk, cost] = cheapest_window(size, stream);
  if (cost > room()) return nullptr;
  if (chunk == nullptr) {
    // Regions never merge, so a few large ones waste less than many small ones.
    const size_t ample = std::min(round_up(stats_.reserved / 4, page_), room());
    Chunk* region = ample > cost ? add_region(ample, stream) : nullptr;
    return region != nullptr ? region : add_region(cost, stream);
  }
  while (chunk->state == Chunk::kHole || chunk->size < size) {
    Chunk* hole = chunk->state == Chunk::kHole ? chunk : chunk->next;
    const size_t needed = std::min(hole->size, round_up(chunk->address + size - hole->address, page_));
    const size_t ample = round_up(hole->address + needed, growth_step()) - hole->address;
    const size_t mapped = map_run(hole->address, std::min({round_up(ample, page_), hole->size, room()}));
    if (mapped < needed) {
      unmap(hole->address, hole->address + mapped);
      return nullptr;
    }
    chunk = chunks_.fill(hole, mapped, stream);
  }
  return chunk;
}

Chunk* Pool::add_region(size_t size, uint16_t stream) {
  const uintptr_t address = map(0, size);
  return address != 0 ? chunks_.add_region(address, size, stream) : nullptr;
}

// Maps the whole limit, or as much of it as the device has free.
void Pool::map_whole_limit(uint16_t stream) {
  mapped_whole_limit_ = true;
  if (room() == 0) return;
  if (cheapest_window(page_, stream).first == nullptr) {
    for (size_t size = room(); size > 0 && add_region(size, stream) == nullptr;) size = size / 10 * 9 & -page_;
    return;
  }
  std::vector<Chunk*> holes = chunks_.holes();
  std::sort(holes.begin(), holes.end(), [](Chunk* a, Chunk* b) { return a->address < b->address; });
  for (Chunk* hole : holes) {
    if (const size_t mapped = map_run(hole->address, std::min(hole->size, room()))) chunks_.fill(hole, mapped, stream);
  }
}

// Returns how much was mapped before the source refused.
size_t Pool::map_run(uintptr_t address, size_t size) {
  size_t mapped = 0;
  try {
    while (mapped < size) {
      const size_t piece = std::min(mapping_size(), size - mapped);
      if (map(address + mapped, piece) == 0) break;
      mapped += piece;
    }
  } catch (...) {
    unmap(address, address + mapped);
    throw;
  }
  return mapped;
}

uintptr_t Pool::map(uintptr_t address, size_t size) {
  void* memory = source_->map(pointer(address), size);
  ++stats_.maps;
  if (memory == nullptr) {
    refused_ = true;
    return 0;
  }
  mappings_.emplace(reinterpret_cast<uintptr_t>(memory), Mapping{.size = size, .is_region = address == 0});
  stats_.reserved += size;
  stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
  // Without growth, do not poison: AddressSanitizer's shadow memory would commit an eighth of the whole limit.
  if (allow_growth_ && source_->is_host_memory()) ASAN_POISON_MEMORY_REGION(memory, size);
  return reinterpret_cast<uintptr_t>(memory);
}

void Pool::unmap(uintptr_t begin, uintptr_t end) noexcept {
  for (auto it = mappings_.lower_bound(begin); it != mappings_.end() && it->first < end; it = mappings_.erase(it)) {
    if (source_->is_host_memory()) ASAN_UNPOISON_MEMORY_REGION(pointer(it->first), it->second.size);
    source_->unmap(pointer(it->first), it->second.size);
    stats_.reserved -= it->second.size;
  }
}

// Lists wholly free mappings outside `spared`, until they add up to `wanted`. It starts from the highest addresses,
// which are used least.
std::vector<Interval> Pool::free_mappings(size_t wanted, Interval spared) const {
  std::vector<Interval> found;
  size_t total = 0;
  for (const Chunk* chunk = chunks_.last()->prev; chunk != chunks_.last() && total < wanted; chunk = chunk->prev) {
    if (chunk->state != Chunk::kFree || chunk->size < page_) continue;
    for (auto it = std::make_reverse_iterator(mappings_.lower_bound(chunk->end()));
         it != mappings_.rend() && it->first >= chunk->address && total < wanted; ++it) {
      const Interval mapping{it->first, it->first + it->second.size};
      if (mapping.end > chunk->end() || (mapping.begin < spared.end && spared.begin < mapping.end)) continue;
      found.push_back(mapping);
      total += it->second.size;
    }
  }
  return found;
}

// Releases enough free mappings to map `cost` more bytes. If there are too few, it releases none and returns false.
bool Pool::make_room_under_limit(size_t cost, Interval spared) {
  if (cost <= room()) return true;
  const size_t excess = stats_.reserved + stats_.outside + cost - stats_.limit;
  std::vector<Interval> mappings = free_mappings(excess, spared);
  if (total_size(mappings) < excess) return false;
  release(std::move(mappings));
  return true;
}

void Pool::release(std::vector<Interval> mappings) {
  if (mappings.empty()) return;
  // Unmapping does not wait for the device, and a queued kernel may still use a chunk that has been freed.
  source_->synchronize();
  sort_by_address(mappings);
  for (Chunk* chunk = chunks_.first(); chunk != chunks_.last();) {
    const auto mapping = chunk->state == Chunk::kFree ? first_overlap(mappings, *chunk) : std::nullopt;
    if (!mapping) {
      chunk = chunk->next;
      continue;
    }
    const bool is_region = mappings_.at(mapping->begin).is_region;
    unmap(mapping->begin, mapping->end);
    Chunk* part = chunks_.take_part(chunk, mapping->begin, mapping->end);
    if (is_region) {
      chunk = part->next->next;
      chunks_.remove_region(part);
    } else {
      chunk = part->next;
      chunks_.make_hole(part);
    }
  }
}

}  // namespace berth::allocator
