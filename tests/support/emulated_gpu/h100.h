// An H100 as cuDNN describes one, which lets it plan without a GPU.
#pragma once

#include "berth/host/error.h"
#include "kernels/cuda/cudnn/conv_plans.h"

namespace berth::kernels::cuda {

inline constexpr std::string_view kH100 = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "multiProcessorCount": 132,
  "warpSize": 32, "totalGlobalMem": 85017493504, "l2CacheSize": 52428800, "smClockRateKHz": 1980000,
  "memClockRateKHz": 2619000, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
  "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "regsPerBlock": 65536,
  "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024, "supportCoopLaunch": 1, "isTccDriver": 0, "pciDeviceId": 0, "cudaDeviceId": 0,
  "memoryBusWidth": 5120, "oversizedSharedMemoryPerBlock": 0, "smCountOrigin": 0
})";

// Later versions of cuDNN link the driver, and do not load without it or the toolkit's stub.
inline constexpr const char* kCudnnNeedsDriver = "this cuDNN plans only with a libcuda.so.1 on the library path";

inline bool cudnn_plans() {
  DnnDescriptor card(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
  card.set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, kH100.size(), kH100.data());
  return card.try_finalize() != CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED;
}

inline const DnnDescriptor& described_h100() {
  static const DnnDescriptor card = [] {
    DnnDescriptor made(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    made.set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, kH100.size(), kH100.data()).finalize();
    return made;
  }();
  return card;
}

inline void name_h100(DnnDescriptor& descriptor, cudnnBackendDescriptorType_t type) {
  if (type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
    descriptor.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, described_h100());
  } else if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, described_h100());
  }
}

inline ConvPlans plan_for_h100(const PackedConv& conv, bool deterministic = true) {
  return {conv, deterministic, name_h100};
}

// The candidate that runs untuned in `workspace`, whose plan this builds.
inline size_t untuned_pick(ConvPlans& plans, size_t workspace) {
  return plans.choices().pick(plans.choices().ranking(), workspace, [&](size_t candidate) { plans.plan(candidate); });
}

}  // namespace berth::kernels::cuda
