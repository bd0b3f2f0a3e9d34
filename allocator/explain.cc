#include "allocator/explain.h"

#include <fmt/core.h>

#include <algorithm>

namespace berth::allocator {
namespace {

template <class Visit>
void for_each_mapped_chunk(const Pool& pool, Visit visit) {
  for (const Chunk* chunk = pool.chunks().first(); chunk != pool.chunks().last(); chunk = chunk->next) {
    if (chunk->state != Chunk::kEdge && chunk->state != Chunk::kHole) visit(*chunk);
  }
}

std::string_view name_of(MemoryUse use) { return kMemoryUseNames[static_cast<size_t>(use)]; }

std::string describe_request(std::string_view name, size_t bytes, MemoryUse use) {
  std::string text = fmt::format("{} is out of memory: cannot allocate {}", name, format_bytes(bytes));
  if (use != MemoryUse::kOther) text += fmt::format(" of {}", name_of(use));
  if (!OpLabel::current().empty()) text += fmt::format(" for {}", OpLabel::current());
  if (!LayerLabel::current().empty()) text += fmt::format(" in layer {}", LayerLabel::current());
  return text;
}

std::string describe_holders(const AllocatorStats& stats) {
  std::string text;
  for (const MemoryUse use : {MemoryUse::kParameters, MemoryUse::kGradients, MemoryUse::kOptimizer,
                              MemoryUse::kActivations, MemoryUse::kScratch, MemoryUse::kOther}) {
    const size_t bytes = stats.in_use_by[static_cast<size_t>(use)];
    if (bytes == 0) continue;
    text += fmt::format("{}{} {} ({:.0f}%)", text.empty() ? "" : ", ", name_of(use), format_bytes(bytes),
                        100.0 * bytes / stats.in_use);
  }
  return text;
}

std::string describe(const Neighbour& neighbour) {
  return fmt::format("{} (pid {})", neighbour.name.empty() ? "a process" : neighbour.name, neighbour.pid);
}

std::string describe_neighbours(const std::vector<Neighbour>& largest_first) {
  constexpr size_t kShown = 3;
  std::string text;
  for (size_t i = 0; i < std::min(kShown, largest_first.size()); ++i) {
    text += fmt::format("{}{} {}", i > 0 ? ", " : "", describe(largest_first[i]), format_bytes(largest_first[i].bytes));
  }
  if (largest_first.size() > kShown) text += fmt::format(" and {} more", largest_first.size() - kShown);
  return text;
}

// Advises how to need less memory, based on what takes most of it.
std::string_view how_to_shrink(const AllocatorStats& stats, size_t bytes, MemoryUse use) {
  const auto share = [&](std::initializer_list<MemoryUse> uses) {
    double total = 0;
    for (const MemoryUse each : uses)
      total += stats.in_use_by[static_cast<size_t>(each)] + (each == use ? 1.0 * bytes : 0);
    return total / (1.0 * stats.in_use + bytes);
  };
  if (share({MemoryUse::kParameters, MemoryUse::kGradients, MemoryUse::kOptimizer}) > 0.5) return "use a smaller model";
  if (share({MemoryUse::kOther}) > 0.5) return "hold less at once";
  return "use a smaller batch or smaller inputs";
}

std::string verdict(const Pool& pool, const AllocatorStats& stats, const Occupancy& device, size_t bytes,
                    MemoryUse use) {
  const size_t capacity = pool.source().capacity();
  const size_t held = stats.in_use + stats.pinned + stats.outside;
  const std::string_view shrink = how_to_shrink(stats, bytes, use);
  if (bytes > capacity) {
    return fmt::format("the request alone is more than the device's {}. Check the shapes, or {}",
                       format_bytes(capacity), shrink);
  }
  const size_t needed = held + round_up(bytes, Allocator::kAlignment);
  if (needed > capacity) {
    return fmt::format("the device is too small: this point needs {} of its {}. To fit, {}", format_bytes(needed),
                       format_bytes(capacity), shrink);
  }
  if (needed > stats.limit) {
    return fmt::format(
        "the limit is too low: this point needs {}, which is {} more. Raise the memory limit or fraction, or {}",
        format_bytes(needed), format_bytes(needed - stats.limit), shrink);
  }
  // Blame another process only if it holds a real share. A display server's few megabytes are not the cause.
  if (pool.refused() && !device.neighbours.empty() && device.neighbours[0].bytes >= std::min(bytes, capacity / 100)) {
    return fmt::format("{} holds {} that this process was allowed to use. Stop it, choose another device, or {}",
                       describe(device.neighbours[0]), format_bytes(device.neighbours[0].bytes), shrink);
  }
  if (pool.refused()) {
    return fmt::format(
        "the device ran out below the limit, so something else holds its memory. Free that, choose another device, or "
        "{}",
        shrink);
  }
  const std::string_view cause = pool.can_remap() ? "memory comes in whole pages, and too many are partly in use"
                                                  : "this device cannot join free memory from separate regions";
  return fmt::format("{}. {}", cause,
                     stats.limit < capacity ? fmt::format("Raise the memory limit or fraction a little, or {}", shrink)
                                            : fmt::format("To fit, {}", shrink));
}

// Each character stands for 1% of the mapped bytes, and is `*` if any of those bytes is not free.
std::string draw_map(const Pool& pool, size_t reserved) {
  constexpr size_t kWidth = 100;
  std::string map(kWidth, '_');
  size_t offset = 0;
  for_each_mapped_chunk(pool, [&](const Chunk& chunk) {
    const size_t first = offset * kWidth / reserved;
    offset += chunk.size;
    const size_t count = (offset - 1) * kWidth / reserved - first + 1;
    if (chunk.state != Chunk::kFree) map.replace(first, count, count, '*');
  });
  return map;
}

}  // namespace

std::string explain_failure(const Pool& pool, const AllocatorStats& stats, std::string_view name, size_t bytes,
                            MemoryUse use, bool injected) {
  size_t largest_free = 0;
  for_each_mapped_chunk(pool, [&](const Chunk& chunk) {
    if (chunk.state == Chunk::kFree) largest_free = std::max(largest_free, chunk.size);
  });
  Occupancy device = pool.source().occupancy();
  std::sort(device.neighbours.begin(), device.neighbours.end(), [](auto& a, auto& b) { return a.bytes > b.bytes; });

  std::string text = describe_request(name, bytes, use);
  text += fmt::format("\n  Pool: in use {}, reserved {}, limit {}, largest free block {}", format_bytes(stats.in_use),
                      format_bytes(stats.reserved), format_bytes(stats.limit), format_bytes(largest_free));
  if (stats.pinned > 0) text += fmt::format(", locked by a replay {}", format_bytes(stats.pinned));
  if (stats.in_use > 0) text += "\n  In use by: " + describe_holders(stats);
  if (stats.outside > 0) {
    text += fmt::format("\n  {}, within the limit: {}",
                        pool.source().is_host_memory() ? "Cached images" : "Context and libraries",
                        format_bytes(stats.outside));
  }
  if (device.free_bytes) {
    text += fmt::format("\n  Device: {} free of {}", format_bytes(*device.free_bytes),
                        format_bytes(pool.source().capacity()));
  }
  if (!device.neighbours.empty()) text += "\n  Other processes: " + describe_neighbours(device.neighbours);
  return text + fmt::format("\n  Verdict: {}.",
                            injected ? "a test injected this failure" : verdict(pool, stats, device, bytes, use));
}

std::string dump(const Pool& pool, const AllocatorStats& stats, std::string_view name) {
  struct Bin {
    size_t chunks = 0;
    size_t bytes = 0;
    size_t chunks_in_use = 0;
    size_t bytes_in_use = 0;
  };
  std::map<size_t, Bin> bins;
  std::map<size_t, size_t> in_use_by_size;
  for_each_mapped_chunk(pool, [&](const Chunk& chunk) {
    Bin& bin = bins[std::bit_floor(chunk.size)];
    ++bin.chunks;
    bin.bytes += chunk.size;
    if (chunk.state != Chunk::kInUse) return;
    ++bin.chunks_in_use;
    bin.bytes_in_use += chunk.size;
    ++in_use_by_size[chunk.size];
  });
  const auto compact = [](size_t bytes) {
    std::string text = format_bytes(bytes);
    std::erase(text, ' ');
    return text;
  };

  std::string text = fmt::format("BFCAllocator dump for {}\n", name);
  for (const auto& [size, bin] : bins) {
    text += fmt::format("Bin ({}): \tTotal Chunks: {}, Chunks in use: {}. {} allocated for chunks. {} in use in bin.\n",
                        size, bin.chunks, bin.chunks_in_use, compact(bin.bytes), compact(bin.bytes_in_use));
  }
  text += "Summary of in-use Chunks by size:\n";
  for (const auto& [size, count] : in_use_by_size) {
    text += fmt::format("{} Chunks of size {} totalling {}\n", count, size, compact(count * size));
  }
  text += fmt::format("Sum Total of in-use chunks: {}\nStats:\n", compact(stats.in_use));
  for (const auto& [key, value] : {std::pair<const char*, size_t>{"Limit:", stats.limit},
                                   {"InUse:", stats.in_use},
                                   {"MaxInUse:", stats.peak_in_use},
                                   {"NumAllocs:", stats.allocations},
                                   {"MaxAllocSize:", stats.largest_allocation},
                                   {"Reserved:", stats.reserved},
                                   {"PeakReserved:", stats.peak_reserved}}) {
    text += fmt::format("{:<14}{:>20}\n", key, value);
  }
  return text + draw_map(pool, stats.reserved) + "\n";
}

}  // namespace berth::allocator
