// Allocation traces, as CSV. The plain form has the header `op,id,bytes` and the rows `a,ID,BYTES` and `f,ID,`. The
// recorded form adds the columns use, stream, operation and layer, and ends its header with its version.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "berth/allocator/allocator.h"

namespace berth {

struct Trace {
  static constexpr size_t kMostEvents = 50'000'000;
  static constexpr size_t kLargestRequest = size_t{1} << 40;

  struct Event {
    size_t bytes = 0;   // Of the block, in a free too.
    uint32_t slot = 0;  // Names a block while it lives. Below `slots`.
    uint16_t stream = 0;
    MemoryUse use = MemoryUse::kOther;
    bool frees = false;
  };
  // Apart from the events, so that a replay does not pull them through the cache.
  struct Origin {
    uint32_t line = 0;
    uint32_t operation = 0;  // Indices into `labels`.
    uint32_t layer = 0;
  };

  std::string name;
  std::vector<Event> events;
  std::vector<Origin> origins;
  std::vector<std::string> labels{""};
  size_t slots = 0;
  size_t peak_live_bytes = 0;
  size_t peak_event = 0;  // The first after which that much is live.
};

// Throws FileError, with the line, for a malformed row, an id that is allocated while live or freed while not, and a
// trace past the limits above or without events.
Trace read_trace(const std::filesystem::path& path);

}  // namespace berth
