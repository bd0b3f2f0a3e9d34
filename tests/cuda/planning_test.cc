// cuDNN plans convolutions for a described H100. That shows support and workspace, and neither speed nor results.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include "conv_plans.h"
#include "conv_shapes.h"

namespace berth::kernels::cuda {
namespace {

constexpr std::string_view kH100 = R"({
  "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "multiProcessorCount": 132,
  "warpSize": 32, "totalGlobalMem": 85017493504, "l2CacheSize": 52428800, "smClockRateKHz": 1980000,
  "memClockRateKHz": 2619000, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
  "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxCtasPerSM": 32, "regsPerBlock": 65536,
  "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448,
  "reservedSharedMemoryPerBlock": 1024, "supportCoopLaunch": 1, "isTccDriver": 0, "pciDeviceId": 0, "cudaDeviceId": 0
})";

ConvPlans plan_for_h100(const PackedConv& conv) {
  static const DnnDescriptor card = [] {
    DnnDescriptor made(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
    made.set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, kH100.size(), kH100.data()).finalize();
    return made;
  }();
  return plan_convolution(conv, [](DnnDescriptor& descriptor, cudnnBackendDescriptorType_t type) {
    if (type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) descriptor.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, card);
    if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, card);
  });
}

TEST(H100, PlansOddConvolutions) {
  for (const ConvShape& shape : odd_conv_shapes()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const Direction direction : {Direction::kForward, Direction::kDataGradient, Direction::kWeightGradient}) {
        for (const bool accumulate : {false, true}) {
          if (accumulate && direction == Direction::kForward) continue;
          EXPECT_NO_THROW(plan_for_h100({direction, shape, dtype, accumulate}));
        }
      }
    }
  }
}

}  // namespace
}  // namespace berth::kernels::cuda
