// Memory that a process has set aside and may not have allocated yet, so that jobs which start together do not all
// count on the same free memory. A claim is a local name (local_socket.h). It is advice to other Berth processes, and
// enforces nothing. A `resource` is a card's UUID, or another word without a slash.
#pragma once

#include <string>
#include <vector>

#include "host/local_socket.h"

namespace berth {

struct MemoryClaim {
  size_t bytes = 0;
  int pid = 0;  // Zero for a process of another PID namespace.
};

// The claim lasts as long as the result.
[[nodiscard]] LocalSocket claim_memory(const std::string& resource, size_t bytes);
std::vector<MemoryClaim> memory_claims(const std::string& resource);

// Hold the result while reading the claims and making one. It keeps other processes from doing the same meanwhile. If
// the holder has stopped, this gives up after a few seconds and returns without the lock.
[[nodiscard]] LocalSocket lock_claims();

// Whether `pid` is the process `ancestor` or one of its descendants, as far as /proc shows.
bool descends_from(int pid, int ancestor);

}  // namespace berth
