// Runs traces through the real allocator, over simulated addresses.
#pragma once

#include <functional>
#include <string>

#include "berth/allocator/trace.h"

namespace berth {

struct ReplayOptions {
  size_t limit = 0;  // Zero means none, which needs growth.
  bool allow_growth = true;
  Paging paging;  // The host's, or kGpuPaging.
};

// Sees each event after it has run: its index, its block, and the allocator.
using ReplayObserver = std::function<void(size_t, Block, const Allocator&)>;

// These three throw OutOfMemory, with the trace's line, if it does not fit.

// One pass over a new allocator. Returns its statistics after the last event.
AllocatorStats replay(const Trace& trace, const ReplayOptions& options, const ReplayObserver& observer = {});

// The median of warm passes, in thread CPU time. If the limit makes pages move, every pass starts from an empty pool.
double nanoseconds_per_event(const Trace& trace, const ReplayOptions& options);

// A self-contained HTML page: memory over time, the address map, and who holds the peak.
std::string replay_report(const Trace& trace, const ReplayOptions& options);

// A limit under which the trace fits, found by bisection to 0.02%. Ignores `options.limit`.
size_t smallest_limit(const Trace& trace, ReplayOptions options);

}  // namespace berth
