// Calls into the CUDA driver. Linking it would keep the module from loading, and so from explaining itself, where there
// is none.
#pragma once

#include <cudaTypedefs.h>
#include <fmt/core.h>

#include "berth/host/error.h"
#include "berth/kernels/nvml.h"
#include "kernels/cuda/device/status.h"

namespace berth::kernels::cuda {

// The function as CUDA 12.0 declares it.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), "use the NVIDIA driver");
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr), "use the NVIDIA driver");
#endif
  if (function == nullptr) throw DeviceError(fmt::format("the NVIDIA driver lacks {}. Upgrade it", name));
  return reinterpret_cast<Function>(function);
}

// The runtime numbers its errors as the driver does.
inline void check_driver(CUresult result, std::string_view action) { check(static_cast<cudaError_t>(result), action); }

inline CUdevice device_of(int ordinal) {
  CUdevice found = 0;
  check_driver(driver_function<PFN_cuDeviceGet_v2000>("cuDeviceGet")(&found, ordinal), "find the GPU");
  return found;
}

// The driver's call is used because it needs no context.
inline bool can_access_peer(int ordinal, int peer) {
  const auto can_access = driver_function<PFN_cuDeviceCanAccessPeer_v4000>("cuDeviceCanAccessPeer");
  int accessible = 0;
  return can_access(&accessible, device_of(ordinal), device_of(peer)) == CUDA_SUCCESS && accessible != 0;
}

// Under MIG this is the instance's.
inline std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  check_driver(driver_function<PFN_cuDeviceGetUuid_v11040>("cuDeviceGetUuid")(&uuid, device), "describe the GPU");
  return card_uuid(uuid.bytes);
}

}  // namespace berth::kernels::cuda
