#include "kernels/cuda/device/device_memory.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "berth/kernels/nvml.h"
#include "kernels/cuda/device/context.h"
#include "kernels/cuda/device/driver.h"
#include "kernels/cuda/device/streams.h"

namespace berth::kernels::cuda {
namespace {

// Libraries load kernels and build graphs between two measurements, so this much of the limit is left for them.
constexpr size_t kHeadroom = size_t{128} << 20;

struct Driver {
  PFN_cuDeviceGet_v2000 device = driver_function<decltype(device)>("cuDeviceGet");
  PFN_cuDeviceGetAttribute_v2000 attribute = driver_function<decltype(attribute)>("cuDeviceGetAttribute");
  PFN_cuMemGetAllocationGranularity_v10020 granularity =
      driver_function<decltype(granularity)>("cuMemGetAllocationGranularity");
  PFN_cuMemAddressReserve_v10020 reserve = driver_function<decltype(reserve)>("cuMemAddressReserve");
  PFN_cuMemAddressFree_v10020 unreserve = driver_function<decltype(unreserve)>("cuMemAddressFree");
  PFN_cuMemCreate_v10020 create = driver_function<decltype(create)>("cuMemCreate");
  PFN_cuMemRelease_v10020 release = driver_function<decltype(release)>("cuMemRelease");
  PFN_cuMemMap_v10020 map = driver_function<decltype(map)>("cuMemMap");
  PFN_cuMemUnmap_v10020 unmap = driver_function<decltype(unmap)>("cuMemUnmap");
  PFN_cuMemSetAccess_v10020 set_access = driver_function<decltype(set_access)>("cuMemSetAccess");
};

// Makes the context current, and lets the pool grow while this thread captures a graph.
class CallScope {
 public:
  explicit CallScope(const Context& context) : scope_(context) { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~CallScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  Context::Scope scope_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// What all the pools on a card hold: logical devices that share one are not outside each other's limits.
std::atomic<size_t>& pooled_bytes(int ordinal) {
  static std::mutex mutex;
  static auto& by_ordinal = *new std::map<int, std::atomic<size_t>>;  // Never destroyed: pools may end at exit.
  const std::lock_guard lock(mutex);
  return by_ordinal[ordinal];
}

// Those known to hold memory on the card, this one included.
std::vector<Neighbour> gpu_processes(const std::string& uuid) {
  std::vector<Neighbour> holders;
  for (const CardProcess& process : card_processes(uuid)) {
    const size_t bytes = process.bytes.value_or(0);
    if (bytes > 0) holders.push_back({.pid = process.pid, .name = process.name, .bytes = bytes});
  }
  return holders;
}

bool is_this_process(const Neighbour& process) { return process.pid == getpid(); }

class DeviceMemory final : public MemorySource {
 public:
  DeviceMemory(int ordinal, cudaStream_t stream) : context_(ordinal), stream_(stream), pooled_(pooled_bytes(ordinal)) {
    const CallScope scope(context_);
    size_t free = 0;
    check(cudaMemGetInfo(&free, &capacity_), "measure the GPU's memory");
    CUdevice device = 0;
    check_driver(driver_.device(&device, ordinal), "find the GPU");
    uuid_ = uuid_of(device);
    check_driver(driver_.attribute(&virtual_memory_, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device),
                 "describe the GPU");
    check_driver(driver_.attribute(&is_integrated_, CU_DEVICE_ATTRIBUTE_INTEGRATED, device), "describe the GPU");
    if (virtual_memory_ == 0) return;
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = ordinal;
    check_driver(driver_.granularity(&paging_.granularity, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
                 "describe the GPU");
  }

  size_t capacity() const override { return capacity_; }
  Paging paging() const override { return paging_; }

  void* reserve(size_t bytes) override {
    if (virtual_memory_ == 0) return nullptr;
    const CallScope scope(context_);
    CUdeviceptr address = 0;
    if (driver_.reserve(&address, bytes, paging_.granularity, 0, 0) != CUDA_SUCCESS) return nullptr;
    return reinterpret_cast<void*>(address);
  }

  void unreserve(void* address, size_t bytes) noexcept override {
    while_driver_runs([&] { driver_.unreserve(reinterpret_cast<CUdeviceptr>(address), bytes); });
  }

  void* map(void* address, size_t bytes) override {
    // Running out here can be explained and recovered from, unlike running out inside a library.
    if (free_bytes() < bytes + kHeadroom) return nullptr;
    const CallScope scope(context_);
    const cudaError_t result = address != nullptr ? map_pages(address, bytes) : make_region(address, bytes);
    if (result == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(result, "take GPU memory");
    pooled_ += bytes;
    return address;
  }

  void unmap(void* address, size_t bytes) noexcept override {
    pooled_ -= bytes;
    while_driver_runs([&] {
      if (std::erase(regions_, address) > 0) {
        cudaFree(address);
      } else {
        driver_.unmap(reinterpret_cast<CUdeviceptr>(address), bytes);
      }
    });
  }

  std::unique_ptr<Fence> fence(Stream stream) override { return std::make_unique<Event>(*this, stream); }

  void synchronize() override {
    const CallScope scope(context_);
    const std::lock_guard lock(capture_mutex());
    check(cudaDeviceSynchronize(), "finish the GPU's work");
  }

  size_t outside_bytes() override {
    const size_t pooled = pooled_;
    const size_t unpooled = capacity_ - std::min(capacity_, free_bytes() + pooled);
    // NVML is slow, and has no news while nobody but the pools has taken or given memory.
    if (unpooled != last_unpooled_) {
      last_unpooled_ = unpooled;
      const std::vector<Neighbour> processes = gpu_processes(uuid_);
      const auto self = std::find_if(processes.begin(), processes.end(), is_this_process);
      outside_ = self != processes.end() ? self->bytes - std::min(self->bytes, pooled)
                                         : std::min(unpooled, kAssumedGpuOverhead);
    }
    return outside_ + kHeadroom;
  }

  Occupancy occupancy() override {
    std::vector<Neighbour> processes = gpu_processes(uuid_);
    // If this process is not among them, the ids are another namespace's and any of them could be this one.
    if (std::erase_if(processes, is_this_process) == 0) processes.clear();
    return {.free_bytes = free_bytes(), .neighbours = std::move(processes)};
  }

 private:
  class Event final : public Fence {
   public:
    Event(const DeviceMemory& memory, Stream stream) : memory_(memory) {
      const CallScope scope(memory_.context_);
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      // If recording fails, the event must be destroyed while the context is still current.
      decltype(event_) created(event, cudaEventDestroy);
      check(cudaEventRecord(event, memory_.native(stream)), "record an event");
      event_ = std::move(created);
    }

    bool reached() override {
      const CallScope scope(memory_.context_);
      const cudaError_t result = cudaEventQuery(event_.get());
      if (result != cudaErrorNotReady) check(result, "finish the GPU's work");
      return result == cudaSuccess;
    }

    void hold_back(Stream stream) override {
      const CallScope scope(memory_.context_);
      check(cudaStreamWaitEvent(memory_.native(stream), event_.get()), "order two streams");
    }

    ~Event() override {
      memory_.while_driver_runs([&] { event_.reset(); });
    }

   private:
    const DeviceMemory& memory_;
    std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_{nullptr, cudaEventDestroy};
  };

  cudaStream_t native(Stream stream) const {
    return stream == Stream::kDefault ? stream_ : reinterpret_cast<cudaStream_t>(static_cast<uintptr_t>(stream));
  }

  template <class Cleanup>
  void while_driver_runs(Cleanup cleanup) const noexcept {
    try {
      const CallScope scope(context_);
      cleanup();
    } catch (const DeviceError&) {
      // The driver has shut down, as it does at exit, and has taken everything with it.
    }
  }

  size_t free_bytes() const {
    const CallScope scope(context_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
    // A card that shares the host's memory counts the page cache as used, though the kernel gives it up on demand.
    return is_integrated_ != 0 ? std::clamp(available_host_memory(), std::min(free, total), total) : free;
  }

  cudaError_t map_pages(void* address, size_t bytes) const {
    const auto pages = reinterpret_cast<CUdeviceptr>(address);
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = driver_.create(&handle, bytes, &properties_, 0);
    if (result != CUDA_SUCCESS) return static_cast<cudaError_t>(result);
    result = driver_.map(pages, bytes, 0, handle, 0);
    // The mapping alone keeps the memory from now on, so unmapping frees it.
    driver_.release(handle);
    if (result != CUDA_SUCCESS) return static_cast<cudaError_t>(result);
    const CUmemAccessDesc access{.location = properties_.location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    result = driver_.set_access(pages, bytes, &access, 1);
    if (result != CUDA_SUCCESS) driver_.unmap(pages, bytes);
    return static_cast<cudaError_t>(result);
  }

  cudaError_t make_region(void*& address, size_t bytes) {
    const cudaError_t result = cudaMalloc(&address, bytes);
    if (result == cudaSuccess) regions_.push_back(address);
    return result;
  }

  Context context_;
  Driver driver_;
  cudaStream_t stream_;
  std::atomic<size_t>& pooled_;
  size_t capacity_ = 0;
  std::string uuid_;
  int is_integrated_ = 0;
  int virtual_memory_ = 0;
  CUmemAllocationProp properties_{};
  Paging paging_ = kGpuPaging;
  std::vector<void*> regions_;
  size_t last_unpooled_ = 0;
  size_t outside_ = 0;
};

}  // namespace

std::unique_ptr<MemorySource> make_device_memory(int ordinal, cudaStream_t stream) {
  return std::make_unique<DeviceMemory>(ordinal, stream);
}

}  // namespace berth::kernels::cuda
