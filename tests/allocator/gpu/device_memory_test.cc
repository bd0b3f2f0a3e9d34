// The GPU's memory source over a mock driver, which holds it to the rules in cuda.h.
#include "device_memory.h"

#include <cuda.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <map>
#include <numeric>

#include "berth/allocator/allocator.h"
#include "mock_nvml.h"

struct CUevent_st {
  cudaStream_t stream = nullptr;
};

namespace {

using namespace berth;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

constexpr size_t kMiB = 1 << 20;
constexpr size_t kGiB = 1 << 30;
constexpr size_t kPage = 2 * kMiB;
constexpr size_t kTotal = 8 * kGiB;
const auto kStream = reinterpret_cast<cudaStream_t>(0x50);

struct Card {
  struct Mapping {
    size_t bytes = 0;
    bool accessible = false;
  };

  size_t own() const {
    size_t bytes = context;
    for (const auto& [address, mapping] : mappings) bytes += mapping.bytes;
    return bytes;
  }
  size_t free() const { return kTotal - own() - neighbour; }
  bool accessible(Block block, size_t bytes) const {
    const auto begin = reinterpret_cast<CUdeviceptr>(block.data);
    CUdeviceptr reached = begin;
    for (const auto& [address, mapping] : mappings) {
      if (address <= reached && mapping.accessible) reached = std::max(reached, address + mapping.bytes);
    }
    return reached >= begin + bytes;
  }

  bool virtual_memory = true;
  bool host_pids = false;
  size_t context = 400 * kMiB;
  size_t neighbour = 0;
  CUresult access_failure = CUDA_SUCCESS;

  CUdeviceptr next_address = CUdeviceptr{1} << 50;
  std::map<CUdeviceptr, size_t> ranges;
  std::map<CUdeviceptr, Mapping> mappings;
  int handles = 0;
  int events = 0;
  int contexts_pushed = 0;
  bool busy = false;
  std::vector<std::pair<cudaStream_t, cudaStream_t>> waits;
} card;

template <class Function>
void* entry(Function function) {
  return reinterpret_cast<void*>(+function);
}

CUresult done(int& counter, int change) {
  counter += change;
  return CUDA_SUCCESS;
}

// A handle is its size.
const std::map<std::string_view, void*> kDriver = {
    {"cuDeviceGet", entry([](CUdevice* device, int ordinal) { return done(*device = 0, ordinal); })},
    {"cuDevicePrimaryCtxRetain", entry([](CUcontext*, CUdevice) { return CUDA_SUCCESS; })},
    {"cuDevicePrimaryCtxRelease", entry([](CUdevice) { return CUDA_SUCCESS; })},
    {"cuCtxPushCurrent", entry([](CUcontext) { return done(card.contexts_pushed, 1); })},
    {"cuCtxPopCurrent", entry([](CUcontext*) { return done(card.contexts_pushed, -1); })},
    {"cuDeviceGetUuid", entry([](CUuuid* uuid, CUdevice) {
       std::iota(uuid->bytes, uuid->bytes + 16, 0xf0);
       return CUDA_SUCCESS;
     })},
    {"cuDeviceGetAttribute",
     entry([](int* value, CUdevice_attribute, CUdevice) { return done(*value = 0, card.virtual_memory ? 1 : 0); })},
    {"cuMemGetAllocationGranularity",
     entry([](size_t* granularity, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
       *granularity = kPage;
       return CUDA_SUCCESS;
     })},
    {"cuMemAddressReserve", entry([](CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
       card.ranges[*address = card.next_address] = bytes;
       card.next_address += bytes;
       return CUDA_SUCCESS;
     })},
    {"cuMemAddressFree", entry([](CUdeviceptr address, size_t bytes) {
       EXPECT_EQ(card.ranges[address], bytes);
       card.ranges.erase(address);
       return CUDA_SUCCESS;
     })},
    {"cuMemCreate",
     entry([](CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* what, unsigned long long) {
       EXPECT_EQ(what->type, CU_MEM_ALLOCATION_TYPE_PINNED);
       EXPECT_EQ(bytes % kPage, 0);
       *handle = bytes;
       return bytes > card.free() ? CUDA_ERROR_OUT_OF_MEMORY : done(card.handles, 1);
     })},
    {"cuMemRelease", entry([](CUmemGenericAllocationHandle) { return done(card.handles, -1); })},
    {"cuMemMap", entry([](CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                          unsigned long long) {
       EXPECT_EQ(std::tuple(address % kPage, offset, handle), std::tuple(0, 0, bytes));
       EXPECT_TRUE(card.mappings.emplace(address, Card::Mapping{bytes}).second);
       return CUDA_SUCCESS;
     })},
    {"cuMemSetAccess", entry([](CUdeviceptr address, size_t, const CUmemAccessDesc* access, size_t) {
       card.mappings.at(address).accessible = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
       return card.access_failure;
     })},
    {"cuMemUnmap", entry([](CUdeviceptr address, size_t bytes) {
       EXPECT_FALSE(card.busy);
       EXPECT_EQ(card.mappings.at(address).bytes, bytes);
       card.mappings.erase(address);
       return CUDA_SUCCESS;
     })}};

cudaError_t in_context() { return card.contexts_pushed > 0 ? cudaSuccess : cudaErrorDeviceUninitialized; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
#endif
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* /*out*/) {
  *function = kDriver.contains(name) ? kDriver.at(name) : entry([] { return CUDA_ERROR_NOT_SUPPORTED; });
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) { return static_cast<cudaError_t>(done(*count = 0, 1)); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = card.free();
  *total = kTotal;
  return in_context();
}

cudaError_t cudaDeviceSynchronize() {
  card.busy = false;
  return in_context();
}

cudaError_t cudaMalloc(void** region, size_t bytes) {
  *region = reinterpret_cast<void*>(card.next_address);
  card.mappings[card.next_address] = {bytes, true};
  card.next_address += bytes;
  return in_context();
}

cudaError_t cudaFree(void* region) {
  EXPECT_EQ(card.mappings.erase(reinterpret_cast<CUdeviceptr>(region)), 1);
  return in_context();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  ++card.events;
  *event = new CUevent_st;
  return in_context();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  --card.events;
  delete event;
  return in_context();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->stream = stream;
  return in_context();
}

cudaError_t cudaEventQuery(cudaEvent_t /*event*/) { return card.busy ? cudaErrorNotReady : in_context(); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  card.waits.emplace_back(stream, event->stream);
  return in_context();
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace {

class DeviceMemory : public testing::Test {
 protected:
  DeviceMemory() {
    card = {};
    mock_processes = [] {
      const unsigned self = card.host_pids ? 4'999'998 : getpid();
      return std::vector<MockProcess>{{self, card.own()}, {4'999'999, card.neighbour}};
    };
  }
  ~DeviceMemory() override {
    EXPECT_EQ(card.mappings.size() + card.ranges.size(), 0);
    EXPECT_EQ(std::tuple(card.handles, card.events, card.contexts_pushed), std::tuple(0, 0, 0));
  }

  static Allocator open(AllocatorOptions options = {}) {
    return Allocator(kernels::cuda::make_device_memory(0, kStream), std::move(options));
  }
};

TEST_F(DeviceMemory, TheLimitHoldsForTheWholeProcess) {
  card.neighbour = 3 * kGiB;
  Allocator allocator = open({.limit = 2 * kGiB, .allow_growth = false});
  allocator.allocate(kMiB);
  EXPECT_EQ(card.own(), 2 * kGiB - 128 * kMiB);
  card.context += 300 * kMiB;
  allocator.enforce_limit();
  EXPECT_THAT(card.own(), AllOf(testing::Le(2 * kGiB - 128 * kMiB), testing::Gt(2 * kGiB - 140 * kMiB)));
}

TEST_F(DeviceMemory, PagesMoveOnlyOnceTheGpuIsIdle) {
  Allocator allocator = open({.limit = (528 + 256) * kMiB});
  std::vector<Block> blocks(16);
  for (Block& block : blocks) block = allocator.allocate(16 * kMiB);
  for (size_t i = 0; i < blocks.size(); i += 2) allocator.deallocate(blocks[i]);
  card.busy = true;
  EXPECT_TRUE(card.accessible(allocator.allocate(128 * kMiB), 128 * kMiB));
  EXPECT_TRUE(card.accessible(blocks[1], 16 * kMiB));
  EXPECT_EQ(allocator.stats().remaps, 1);
}

TEST_F(DeviceMemory, PlainRegionsServeWithoutVirtualMemory) {
  card.virtual_memory = false;
  Allocator allocator = open();
  const Block block = allocator.allocate(5 * kMiB);
  EXPECT_TRUE(card.accessible(block, 5 * kMiB));
  allocator.deallocate(block);
  allocator.release_cached_memory();
  EXPECT_EQ(card.own(), card.context);
}

TEST_F(DeviceMemory, ANeighbourIsNamedUnlessItCouldBeThisProcess) {
  Allocator allocator = open();
  allocator.allocate(kGiB);
  card.neighbour = 6 * kGiB;
  EXPECT_THAT([&] { allocator.allocate(kGiB); },
              ThrowsMessage<OutOfMemory>(AllOf(HasSubstr("Other processes: a process (pid 4999999) 6.0 GiB\n"),
                                               HasSubstr("Verdict: a process (pid 4999999) holds 6.0 GiB"))));
  card.host_pids = true;
  EXPECT_THAT([&] { allocator.allocate(kGiB); },
              ThrowsMessage<OutOfMemory>(AllOf(HasSubstr("something else holds"), Not(HasSubstr("pid")))));
}

TEST_F(DeviceMemory, InAContainerTheContextIsStillCounted) {
  card.host_pids = true;
  Allocator allocator = open({.limit = 2 * kGiB, .allow_growth = false});
  allocator.allocate(kMiB);
  EXPECT_EQ(card.own(), 2 * kGiB - 128 * kMiB);
}

TEST_F(DeviceMemory, StreamsWaitOnEvents) {
  Allocator allocator = open({.limit = 530 * kMiB});
  allocator.deallocate(allocator.allocate(kPage));
  card.busy = true;
  allocator.deallocate(allocator.allocate(kPage, MemoryUse::kOther, Stream{0x60}), Stream::kDefault);
  EXPECT_THAT(card.waits, testing::ElementsAre(std::pair(reinterpret_cast<cudaStream_t>(0x60), kStream)));
  EXPECT_EQ(card.events, 1);
  EXPECT_TRUE(allocator.try_allocate(kPage));
}

TEST_F(DeviceMemory, AFailedDriverIsNotCalledOutOfMemory) {
  Allocator allocator = open();
  card.access_failure = CUDA_ERROR_UNKNOWN;
  EXPECT_THROW(allocator.allocate(kMiB), DeviceError);
}

}  // namespace
