#include "kernels/cuda/malloc/heap.h"

#include <fmt/core.h>

#include <algorithm>

#include "kernels/cuda/device/status.h"

namespace berth::kernels::cuda {
namespace {

// PyTorch's and CuPy's own pools align to this. Since every size is a multiple of it, so is every address.
constexpr size_t kAlignment = 512;
// Libraries load kernels at any time, and a pool that no longer grows would not notice the memory that they take.
constexpr std::chrono::seconds kLimitCheckPeriod{1};

size_t aligned(size_t bytes) { return (std::min(bytes, SIZE_MAX / 2) + kAlignment - 1) & -kAlignment; }

cudaStream_t canonical(cudaStream_t stream) {
  if (stream == cudaStreamPerThread) {
    throw InvalidArgument(
        "Berth's allocator does not support the per-thread default stream, since its handle means another stream in "
        "each thread. Create a stream instead");
  }
  return stream == cudaStreamLegacy ? nullptr : stream;
}

}  // namespace

Heap& Heap::of_process() {
  static auto& heap = *new Heap;
  return heap;
}

void Heap::configure(const Options& options) {
  if (!(options.fraction > 0 && options.fraction <= 1)) {
    throw InvalidArgument(fmt::format("memory_fraction is {}, expected above 0 and at most 1", options.fraction));
  }
  if (options.limit < size_t{1} << 20) {
    throw InvalidArgument(fmt::format("memory_limit is {} bytes, expected at least 1 MiB", options.limit));
  }
  const std::lock_guard lock(mutex_);
  if (!cards_.empty() && options != options_) {
    throw InvalidArgument(fmt::format("the memory options cannot change, since Berth's allocator is in use on {}",
                                      cards_.begin()->second.name));
  }
  options_ = options;
}

Heap::Card& Heap::open(int device) {
  if (const auto found = cards_.find(device); found != cards_.end()) return found->second;
  int count = 0;
  check(cudaGetDeviceCount(&count), "find the GPU");
  if (device < 0 || device >= count) {
    throw DeviceError(fmt::format("there is no GPU {}: the numbers go from 0 to {}", device, count - 1));
  }
  auto source = std::make_unique<CardSource>(device, open_cards_);
  Card card{.name = fmt::format("/device:GPU:{}", device), .source = source.get()};
  const auto share = static_cast<size_t>(options_.fraction * static_cast<double>(source->capacity()));
  card.allocator = std::make_unique<Allocator>(std::move(source),
                                               AllocatorOptions{.name = card.name,
                                                                .limit = std::clamp<size_t>(share, 1, options_.limit),
                                                                .allow_growth = options_.allow_growth});
  Card& opened = cards_.emplace(device, std::move(card)).first->second;
  open_cards_.sources.push_back(opened.source);
  return opened;
}

void* Heap::allocate(size_t bytes, int device, cudaStream_t stream) {
  if (bytes == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  Card& card = open(device);
  try {
    Allocation allocation = take(aligned(bytes), card, canonical(stream));
    void* pointer = allocation.block.data;
    allocations_.emplace(pointer, std::move(allocation));
    return pointer;
  } catch (const CaptureConflict&) {
    const AllocatorStats stats = card.allocator->stats();
    throw OutOfMemory(fmt::format(
        "{} is out of memory: cannot allocate {} while a CUDA graph is captured\n  Pool: in use {}, reserved {}, limit "
        "{}\n  Context and libraries, within the limit: {}\n  Verdict: no more can be mapped, and free pages cannot "
        "move during a capture. Empty the cache before the capture, or raise the memory limit or fraction.",
        card.name, format_bytes(bytes), format_bytes(stats.in_use), format_bytes(stats.reserved),
        format_bytes(stats.limit), format_bytes(stats.outside)));
  }
}

Heap::Allocation Heap::take(size_t bytes, Card& card, cudaStream_t stream) {
  for (const Capture& capture : captures_) {
    if (capture.card != &card || !capture.covers(stream)) continue;
    GraphPool& pool = card.pools.at(capture.id);
    return {.block = pool.allocate(bytes, stream), .card = &card, .stream = stream, .pool = &pool};
  }
  if (card.source->is_capturing(stream)) {
    throw InvalidArgument(
        "cannot allocate on a stream that is being captured: Berth's allocator was not told of this CUDA graph, so it "
        "could not keep the memory for the graph's replays. Allocate before the capture");
  }
  const Stream slot = card.source->take_slot(stream);
  try {
    return {.block = take_from_card(bytes, card, slot), .card = &card, .stream = stream, .slot = slot};
  } catch (...) {
    card.source->leave_slot(slot);
    throw;
  }
}

Block Heap::take_from_card(size_t bytes, Card& card, Stream slot) {
  const auto now = std::chrono::steady_clock::now();
  if (captures_.empty() && now - card.limit_checked > kLimitCheckPeriod) {
    card.limit_checked = now;
    card.allocator->enforce_limit();
  }
  if (!card.pools.empty()) {
    if (const auto block = card.allocator->try_allocate(bytes, MemoryUse::kOther, slot)) return *block;
    if (captures_.empty()) drop_unused_pools(card);
  }
  return card.allocator->allocate(bytes, MemoryUse::kOther, slot);
}

void Heap::deallocate(void* pointer) {
  if (pointer == nullptr) return;
  const std::lock_guard lock(mutex_);
  const auto entry = allocations_.extract(pointer);
  if (!entry) throw InvalidArgument(fmt::format("{} is not a live block of Berth's allocator", pointer));
  const auto& [block, card, stream, slot, pool, other_streams] = entry.mapped();
  if (pool != nullptr) return pool->deallocate(block, stream, !other_streams.empty());
  if (other_streams.empty()) {
    card->allocator->deallocate(block);
  } else {
    // During a capture no event can be recorded, and the block stays out of use until the next wait for the card.
    card->allocator->deallocate(block, card->source->all_of(other_streams));
  }
  card->source->leave_slot(slot);
}

void Heap::record_stream(void* pointer, cudaStream_t stream) {
  stream = canonical(stream);
  const std::lock_guard lock(mutex_);
  const auto found = allocations_.find(pointer);
  if (found == allocations_.end()) return;
  std::vector<cudaStream_t>& others = found->second.other_streams;
  // With several cards, the null handle may be another card's default stream.
  const bool is_own = stream == found->second.stream && (stream != nullptr || cards_.size() == 1);
  if (!is_own && std::find(others.begin(), others.end(), stream) == others.end()) others.push_back(stream);
}

void Heap::drop_unused_pools(Card& card) {
  const auto is_unused = [](const auto& entry) { return entry.second.is_unused(); };
  if (std::none_of(card.pools.begin(), card.pools.end(), is_unused)) return;
  card.source->synchronize();
  std::erase_if(card.pools, is_unused);
}

void Heap::empty_cache() {
  const std::lock_guard lock(mutex_);
  if (!captures_.empty()) return;
  for (auto& [device, card] : cards_) {
    drop_unused_pools(card);
    card.allocator->release_cached_memory();
  }
}

void Heap::begin_pool(int device, PoolId id, StreamFilter covers) {
  const std::lock_guard lock(mutex_);
  Card& card = open(device);
  card.pools.try_emplace(id, *card.allocator).first->second.add_graph();
  captures_.insert(captures_.begin(), {&card, id, std::move(covers)});
  ++open_cards_.captures;
}

void Heap::end_pool(int device, PoolId id) {
  const std::lock_guard lock(mutex_);
  const Card* card = &open(device);
  const auto found = std::find_if(captures_.begin(), captures_.end(),
                                  [&](const Capture& capture) { return capture.card == card && capture.id == id; });
  if (found == captures_.end()) {
    throw InvalidArgument(fmt::format("the graph pool ({}, {}) is not open on {}", id.first, id.second, card->name));
  }
  captures_.erase(found);
  --open_cards_.captures;
}

void Heap::release_pool(int device, PoolId id) {
  const std::lock_guard lock(mutex_);
  Card& card = open(device);
  const auto found = card.pools.find(id);
  if (found == card.pools.end() || !found->second.remove_graph()) {
    throw InvalidArgument(fmt::format("no graph holds the pool ({}, {}) on {}", id.first, id.second, card.name));
  }
  if (found->second.has_graphs()) return;
  // A capture that failed may never have ended its pool.
  std::erase_if(captures_, [&](const Capture& capture) { return capture.card == &card && capture.id == id; });
  open_cards_.captures = static_cast<int>(captures_.size());
}

AllocatorStats Heap::stats(int device) {
  const std::lock_guard lock(mutex_);
  const auto found = cards_.find(device);
  return found != cards_.end() ? found->second.allocator->stats() : AllocatorStats();
}

void Heap::reset_peaks(int device) {
  const std::lock_guard lock(mutex_);
  if (const auto found = cards_.find(device); found != cards_.end()) found->second.allocator->reset_peaks();
}

}  // namespace berth::kernels::cuda
