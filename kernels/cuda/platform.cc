// The module's entry point, and the discovery of cards.
#include <fmt/core.h>

#include "berth/allocator/error.h"
#include "cuda_backend.h"
#include "driver.h"

namespace berth::kernels::cuda {
namespace {

// The driver's call is used because it needs no context.
std::vector<int> peers_of(int ordinal, int count) {
  const auto get_device = driver_function<PFN_cuDeviceGet_v2000>("cuDeviceGet");
  const auto can_access = driver_function<PFN_cuDeviceCanAccessPeer_v4000>("cuDeviceCanAccessPeer");
  const auto device = [&](int index) {
    CUdevice found = 0;
    check_driver(get_device(&found, index), "find the GPU");
    return found;
  };
  std::vector<int> peers;
  for (int other = 0; other < count; ++other) {
    int accessible = 0;
    if (other != ordinal && can_access(&accessible, device(ordinal), device(other)) == CUDA_SUCCESS &&
        accessible != 0) {
      peers.push_back(other);
    }
  }
  return peers;
}

// Creates no context.
PhysicalDevice describe(int ordinal, int count) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, ordinal), "describe the GPU");
  const std::string bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", card.pciDomainID, card.pciBusID, card.pciDeviceID);
  return {.description = fmt::format("device: {}, name: {}, pci bus id: {}, compute capability: {}.{}", ordinal,
                                     card.name, bus_id, card.major, card.minor),
          .model = card.name,
          .total_memory = card.totalGlobalMem,
          .bus_id = bus_id,
          .peers = peers_of(ordinal, count)};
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
    const int count = count_devices();
    std::vector<PhysicalDevice> devices(count);
    for (int i = 0; i < count; ++i) devices[i] = describe(i, count);
    return devices;
  }

  std::unique_ptr<Backend> open(int index) override {
    const int count = count_devices();
    if (index < 0 || index >= count) {
      throw DeviceError(fmt::format("there is no GPU {}: the numbers go from 0 to {}", index, count - 1));
    }
    const PhysicalDevice card = describe(index, count);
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
