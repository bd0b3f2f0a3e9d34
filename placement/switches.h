#pragma once

#include <atomic>

namespace berth::placement {

// The settings that may change at any time. Ops read them without a lock.
inline std::atomic<bool> allow_soft_placement = false;
inline std::atomic<bool> log_device_placement = false;

}  // namespace berth::placement
