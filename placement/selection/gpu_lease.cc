#include "placement/selection/gpu_lease.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "host/memory_claims.h"

namespace berth::placement {
namespace {

constexpr int kPlaces = 64;

std::string claim_name(const std::string& uuid, std::string_view kind, int number) {
  return fmt::format("{}/{}/{}", uuid, kind, number);
}

}  // namespace

ClaimCount count_claims(const std::string& uuid) {
  ClaimCount count{.uuid = uuid};
  if (uuid.empty()) return count;
  const LocalSocket probe;
  // Scan upwards. A claim that another process makes meanwhile is then either counted, or takes `first_free`, which
  // makes GpuLease::take() fail so that the caller counts again.
  for (int place = 0; place < kPlaces; ++place) {
    if (probe.sees_name(claim_name(uuid, "place", place))) {
      ++count.taken;
    } else if (!count.first_free) {
      count.first_free = place;
    }
  }
  return count;
}

bool has_claim(const std::string& uuid, int pid) { return LocalSocket().sees_name(claim_name(uuid, "pid", pid)); }

// The memory claim is checked too, since the lease's name could be that of a process in another PID namespace.
bool inherited_lease(const std::string& uuid) {
  return has_claim(uuid, getpid()) && std::ranges::count(memory_claims(uuid), getpid(), &MemoryClaim::pid) > 0;
}

std::optional<GpuLease> GpuLease::take(const ClaimCount& count) {
  GpuLease claim;
  if (!count.first_free || inherited_lease(count.uuid)) return claim;
  if (claim.place_.take_name(claim_name(count.uuid, "place", *count.first_free)) == EADDRINUSE) return std::nullopt;
  claim.owner_.take_name(claim_name(count.uuid, "pid", getpid()));
  return claim;
}

std::optional<GpuLease> GpuLease::take_any(const std::string& uuid) {
  std::optional<GpuLease> lease;
  for (int i = 0; !lease && i < kMaxClaimAttempts; ++i) lease = take(count_claims(uuid));
  return lease;
}

void GpuLease::keep_across_exec() {
  place_.keep_across_exec();
  owner_.keep_across_exec();
}

}  // namespace berth::placement
