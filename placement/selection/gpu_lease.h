// How Berth's processes tell each other which cards they have taken, in the seconds before the driver shows it.
//
// A lease is a local name (host/local_socket.h), one of 64 for each card, and nobody waits for one. A user who binds
// these names can make a card look busy, as they could by using it. Where names are not seen, cards just look
// unclaimed.
#pragma once

#include <optional>
#include <string>

#include "host/local_socket.h"

namespace berth::placement {

// An attempt fails only when another process has just succeeded, so this many are ample.
inline constexpr int kMaxClaimAttempts = 256;

struct ClaimCount {
  std::string uuid;
  int taken = 0;
  std::optional<int> first_free;  // Empty if no claim can be made.
};

ClaimCount count_claims(const std::string& uuid);
bool has_claim(const std::string& uuid, int pid);
// Whether this process has a lease on the card from the `berth run` that became this program.
bool inherited_lease(const std::string& uuid);

class GpuLease {
 public:
  // Returns nullopt if `count` is out of date: every process takes the first free name, so another has then taken it.
  // If claims are impossible here, it returns a lease that holds nothing.
  static std::optional<GpuLease> take(const ClaimCount& count);
  // Counts and takes until that succeeds.
  static std::optional<GpuLease> take_any(const std::string& uuid);

  void keep_across_exec();

 private:
  LocalSocket place_;
  LocalSocket owner_;  // Named after the process, so that it is not counted again once the driver lists it.
};

}  // namespace berth::placement
