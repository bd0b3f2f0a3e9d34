// The module's entry point, and the discovery of cards.
#include <cudnn_version.h>
#include <fmt/core.h>

#include "berth/host/error.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device/driver.h"

namespace berth::kernels::cuda {
namespace {

cudaDeviceProp properties_of(int ordinal) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, ordinal), "describe the GPU");
  return card;
}

std::vector<int> peers_of(int ordinal, int count) {
  std::vector<int> peers;
  for (int other = 0; other < count; ++other) {
    if (other != ordinal && can_access_peer(ordinal, other)) peers.push_back(other);
  }
  return peers;
}

// Creates no context.
PhysicalDevice describe(int ordinal, int count) {
  const cudaDeviceProp card = properties_of(ordinal);
  const std::string uuid = uuid_of(device_of(ordinal));
  const std::string bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", card.pciDomainID, card.pciBusID, card.pciDeviceID);
  return {.description = fmt::format("device: {}, name: {}, pci bus id: {}, compute capability: {}.{}", ordinal,
                                     card.name, bus_id, card.major, card.minor),
          .model = card.name,
          .total_memory = card.totalGlobalMem,
          .bus_id = bus_id,
          .peers = peers_of(ordinal, count),
          .uuid = uuid,
          .smi_index = card_status(uuid).smi_index};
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

  std::string build() const override {
    return fmt::format("CUDA {}, cuDNN {}.{}, architectures {}", version_text(CUDART_VERSION), CUDNN_MAJOR, CUDNN_MINOR,
                       BERTH_CUDA_ARCHITECTURES);
  }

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
    try {
      return open_backend(index);
    } catch (const MissingCode& error) {
      const cudaDeviceProp card = properties_of(index);
      throw DeviceError(fmt::format("its compute capability is {}.{}, and this build is for {}: {}", card.major,
                                    card.minor, BERTH_CUDA_ARCHITECTURES, error.what()));
    }
  }
};

}  // namespace
}  // namespace berth::kernels::cuda

berth::kernels::Platform* berth_platform() { return new berth::kernels::cuda::CudaPlatform(); }
