// What NVIDIA's management library knows about a card. It comes with the driver, and needs no CUDA context.
#pragma once

#include <driver_types.h>

#include <vector>

#include "berth/allocator/memory_source.h"

namespace berth::kernels::cuda {

// The processes that hold memory on a card or MIG instance, this one included. Empty if NVML is absent or will not say.
// In a container the ids may be the host's. Thread-safe.
std::vector<Neighbour> gpu_processes(const cudaUUID_t& uuid);

}  // namespace berth::kernels::cuda
