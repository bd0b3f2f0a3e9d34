// The module's entry point, and the discovery of cards.
#include <fmt/core.h>

#include "berth/allocator/error.h"
#include "cuda_backend.h"
#include "status.h"

namespace berth::kernels::cuda {
namespace {

// Creates no context.
PhysicalDevice describe(int ordinal) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, ordinal), "describe the GPU");
  return {.description = fmt::format(
              "device: {}, name: {}, pci bus id: {:04x}:{:02x}:{:02x}.0, compute capability: {}.{}", ordinal, card.name,
              card.pciDomainID, card.pciBusID, card.pciDeviceID, card.major, card.minor),
          .model = card.name,
          .total_memory = card.totalGlobalMem};
}

// Throws rather than return zero.
int count_devices() {
  int count = 0;
  cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess && count == 0) code = cudaErrorNoDevice;
  if (code != cudaSuccess) throw DeviceError(explain(code, Circumstances::current()));
  return count;
}

class CudaPlatform final : public Platform {
 public:
  std::string type() const override { return "GPU"; }

  std::vector<PhysicalDevice> discover() override {
    std::vector<PhysicalDevice> devices(count_devices());
    for (size_t i = 0; i < devices.size(); ++i) devices[i] = describe(static_cast<int>(i));
    return devices;
  }

  std::unique_ptr<Backend> open(int index) override {
    const int count = count_devices();
    if (index < 0 || index >= count) {
      throw DeviceError(fmt::format("there is no GPU {}: the numbers go from 0 to {}", index, count - 1));
    }
    const PhysicalDevice card = describe(index);
    try {
      return open_backend(index);
    } catch (const DeviceError& error) {
      throw DeviceError(fmt::format("GPU {} ({}) is unusable: {}", index, card.description, error.what()));
    }
  }
};

}  // namespace
}  // namespace berth::kernels::cuda

berth::kernels::Platform* berth_platform_1() { return new berth::kernels::cuda::CudaPlatform(); }
