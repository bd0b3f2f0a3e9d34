#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <sstream>

#include "tests/support/fake_gpu/server.h"

struct CUevent_st {
  cudaStream_t stream = nullptr;
  bool timed = false;
  cudaGraph_t capture = nullptr;
  std::set<size_t> nodes;
  int milliseconds = 0;  // Each is recorded one after the last.
};

namespace {

using namespace berth::fake;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "fake CUDA: %s\n", rule);
  std::abort();
}

void meet(std::atomic<int>& arrived) {
  for (++arrived; arrived < server().together;) usleep(200);
}

// nvidia-smi's number for each of CUDA's, by the Programming Guide's rules for the two variables.
std::vector<int> visible_cards() {
  std::vector<int> all(server().card_count);
  for (int i = 0; i < server().card_count; ++i) all[i] = i;
  const char* order = std::getenv("CUDA_DEVICE_ORDER");
  if (order == nullptr || std::strcmp(order, "PCI_BUS_ID") != 0) {
    const auto slowness = [](int i) { return std::pair(server().cards[i].is_t4, i); };
    std::sort(all.begin(), all.end(), [&](int a, int b) { return slowness(a) < slowness(b); });
  }
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) return all;
  std::vector<int> visible;
  std::istringstream list(variable);
  for (std::string entry; std::getline(list, entry, ',');) {
    size_t place = all.size();
    if (entry.starts_with("GPU-")) {
      place = std::find_if(all.begin(), all.end(), [&](int i) { return server().uuid(i).starts_with(entry); }) -
              all.begin();
    } else if (entry[0] >= '0' && entry[0] <= '9') {
      place = std::stoul(entry);
    }
    if (place >= all.size()) break;
    visible.push_back(all[place]);
  }
  return visible;
}

Card& card(int ordinal) { return server().cards[visible_cards().at(ordinal)]; }

// The real runtime would make a context on device 0 instead.
int current() {
  require(!context_stack().empty(), "a call needs a context, and none is current");
  return static_cast<int>(context_stack().back() - client().contexts);
}

CUresult retain(CUcontext* context, CUdevice device) {
  *context = &client().contexts[device];
  if ((*context)->holders == 0) {
    meet(server().asked);
    Card& wanted = card(device);
    const bool held = wanted.mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && !processes_on(wanted).empty();
    if (held || wanted.mode == CU_COMPUTEMODE_PROHIBITED) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (free_bytes(wanted) < kContextBytes) return CUDA_ERROR_OUT_OF_MEMORY;
    ++wanted.contexts_made;
    client().entries[device] = &wanted.add_process(getpid(), kContextBytes);
  }
  ++(*context)->holders;
  return CUDA_SUCCESS;
}

CUresult get_uuid(CUuuid* uuid, CUdevice device) {
  std::string digits = server().uuid(visible_cards().at(device)).substr(4);
  std::erase(digits, '-');
  for (size_t i = 0; i < 16; ++i) uuid->bytes[i] = static_cast<char>(std::stoi(digits.substr(2 * i, 2), nullptr, 16));
  return CUDA_SUCCESS;
}

void map(CUdeviceptr address, size_t bytes, bool accessible) {
  require(client().mappings.emplace(address, Client::Mapping{bytes, accessible}).second, "mapped twice");
  client().entries[current()]->bytes += bytes;
}

void unmap(CUdeviceptr address) {
  client().entries[current()]->bytes -= client().mappings.at(address).bytes;
  client().mappings.erase(address);
}

CUdeviceptr new_addresses(size_t bytes) { return (client().next_address += bytes) - bytes; }

template <class Function>
void* entry(Function function) {
  return reinterpret_cast<void*>(+function);
}

template <class T, class Value>
CUresult give(T* out, Value value) {
  *out = value;
  return CUDA_SUCCESS;
}

// A handle of memory is its size.
const std::map<std::string_view, void*> kDriver = {
    {"cuDeviceGet", entry([](CUdevice* device, int ordinal) { return give(device, ordinal); })},
    {"cuDeviceGetUuid", entry(get_uuid)},
    {"cuDeviceCanAccessPeer",
     entry([](int* can, CUdevice from, CUdevice) { return give(can, card(from).is_t4 ? 0 : 1); })},
    {"cuDeviceGetAttribute", entry([](int* value, CUdevice_attribute attribute, CUdevice device) {
       const Card& own = card(device);
       return give(value,
                   (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED ? own.is_integrated : own.virtual_memory) ? 1 : 0);
     })},
    {"cuDevicePrimaryCtxRetain", entry(retain)},
    {"cuDevicePrimaryCtxRelease", entry([](CUdevice device) {
       if (--client().contexts[device].holders == 0) client().entries[device]->pid = 0;
       return CUDA_SUCCESS;
     })},
    {"cuCtxPushCurrent", entry([](CUcontext context) {
       context_stack().push_back(context);
       return CUDA_SUCCESS;
     })},
    {"cuCtxPopCurrent", entry([](CUcontext*) {
       context_stack().pop_back();
       return CUDA_SUCCESS;
     })},
    {"cuMemGetAllocationGranularity", entry([](size_t* granularity, const CUmemAllocationProp*,
                                               CUmemAllocationGranularity_flags) { return give(granularity, kPage); })},
    {"cuMemAddressReserve", entry([](CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
       client().ranges[*address = new_addresses(bytes)] = bytes;
       return CUDA_SUCCESS;
     })},
    {"cuMemAddressFree", entry([](CUdeviceptr address, size_t bytes) {
       require(client().ranges.extract(address).mapped() == bytes, "addresses are freed whole");
       return CUDA_SUCCESS;
     })},
    {"cuMemCreate",
     entry([](CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* what, unsigned long long) {
       require(what->type == CU_MEM_ALLOCATION_TYPE_PINNED && bytes % kPage == 0, "memory is pinned, in whole pages");
       require(what->location.id == current(), "memory is taken from another card");
       if (bytes > free_bytes(card(current()))) return CUDA_ERROR_OUT_OF_MEMORY;
       ++client().handles;
       return give(handle, bytes);
     })},
    {"cuMemRelease", entry([](CUmemGenericAllocationHandle) { return give(&client().handles, client().handles - 1); })},
    {"cuMemMap", entry([](CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                          unsigned long long) {
       require(address % kPage == 0 && offset == 0 && handle == bytes, "a handle is mapped whole, on a page");
       map(address, bytes, false);
       return CUDA_SUCCESS;
     })},
    {"cuMemSetAccess", entry([](CUdeviceptr address, size_t, const CUmemAccessDesc* access, size_t) {
       Client::Mapping& mapping = client().mappings.at(address);
       mapping.accessible = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
       mapping.cards.insert(access->location.id);
       return card(current()).access_failure;
     })},
    {"cuMemUnmap", entry([](CUdeviceptr address, size_t bytes) {
       require(!client().busy && client().mappings.at(address).bytes == bytes, "memory is unmapped whole, when idle");
       unmap(address);
       return CUDA_SUCCESS;
     })}};

// What each kernel may ask for on each card, beyond the 48 KiB that all may.
std::mutex shared_limits_mutex;
std::map<std::pair<int, const void*>, size_t> shared_limits;

// The context of each stream that was created here, or null once it is destroyed. Tests also make up handles.
std::mutex streams_mutex;
auto& stream_contexts = *new std::map<cudaStream_t, CUcontext>;

void note_stream(cudaStream_t stream, CUcontext context) {
  const std::lock_guard lock(streams_mutex);
  stream_contexts[stream] = context;
}

bool is_on_another_card(cudaStream_t stream) {
  const std::lock_guard lock(streams_mutex);
  const auto found = stream_contexts.find(stream);
  if (found == stream_contexts.end()) return false;
  require(found->second != nullptr, "a stream is used after it was destroyed");
  return found->second != &client().contexts[current()];
}

cudaError_t in_context() {
  current();
  return cudaSuccess;
}

}  // namespace

bool berth::fake::issue(cudaStream_t stream, const std::string& call) {
  if (stream->capture == nullptr) return true;
  require(call != "wait" && call != "upload" && call != "download", "a captured stream is waited for, or copies");
  stream->capture->nodes.push_back({call, stream->last_nodes});
  stream->last_nodes = {stream->capture->nodes.size() - 1};
  return false;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
#endif
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* /*out*/) {
  *function = kDriver.at(name);
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = server().driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  [[maybe_unused]] static const bool started = (meet(server().started), true);
  if (server().driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  if (server().start_failure != cudaSuccess) return server().start_failure;
  *count = static_cast<int>(visible_cards().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  const Card& found = card(ordinal);
  std::snprintf(properties->name, sizeof properties->name, "%s", found.model());
  properties->major = found.is_t4 ? 7 : 9;
  properties->minor = found.is_t4 ? 5 : 0;
  properties->pciBusID = Server::bus(visible_cards()[ordinal]);
  properties->totalGlobalMem = found.total;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  const bool is_t4 = card(ordinal).is_t4;
  const std::map<cudaDeviceAttr, int> known = {{cudaDevAttrComputeCapabilityMajor, is_t4 ? 7 : 9},
                                               {cudaDevAttrMultiProcessorCount, is_t4 ? 40 : 132},
                                               {cudaDevAttrMaxSharedMemoryPerBlockOptin, is_t4 ? 65536 : 232448},
                                               {cudaDevAttrMaxSharedMemoryPerMultiprocessor, is_t4 ? 65536 : 233472}};
  if (!known.contains(attribute)) return cudaErrorInvalidValue;
  *value = known.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  require(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize,
          "a kernel gets an attribute that the fake does not know");
  require(!card(current()).is_t4 && value <= 232448, "a kernel asks for more shared memory than the card has");
  const std::lock_guard lock(shared_limits_mutex);
  shared_limits[{current(), function}] = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  attributes->ptxVersion = std::min(card(current()).is_t4 ? 75 : 90, server().newest_code);
  return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** address, const void* /*symbol*/) {
  *address = reinterpret_cast<void*>((uintptr_t{1} << 40) * (current() + 1));
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  require(config->numAttrs == 1 && config->attrs->id == cudaLaunchAttributeProgrammaticStreamSerialization,
          "a launch has an attribute that the fake does not know");
  require(!card(current()).is_t4 && server().newest_code >= 90, "a kernel that cannot wait is launched dependently");
  client().dependent_launches += config->attrs->val.programmaticStreamSerializationAllowed;
  // A test may define its own, which a direct call would pass over.
  const auto launch = reinterpret_cast<decltype(&cudaLaunchKernel)>(dlsym(RTLD_DEFAULT, "cudaLaunchKernel"));
  return launch(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) { return cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes(card(current()));
  *total = card(current()).total;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  require(client().captures == 0, "the device is waited for during a capture");
  client().busy = false;
  if (!client().busy_streams.empty()) client().busy_streams.clear();
  return in_context();
}

cudaError_t cudaMalloc(void** region, size_t bytes) {
  *region = reinterpret_cast<void*>(new_addresses(bytes));
  map(reinterpret_cast<CUdeviceptr>(*region), bytes, true);
  return cudaSuccess;
}

cudaError_t cudaFree(void* region) {
  unmap(reinterpret_cast<CUdeviceptr>(region));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  ++client().pinned_buffers;
  *memory = std::malloc(bytes);
  return in_context();
}

cudaError_t cudaFreeHost(void* memory) {
  --client().pinned_buffers;
  std::free(memory);
  return in_context();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ++client().events;
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return in_context();
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  --client().events;
  delete event;
  return in_context();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  static std::atomic<int> recorded = 0;
  if (is_on_another_card(stream)) return cudaErrorInvalidResourceHandle;
  event->stream = stream;
  event->capture = client().captures > 0 ? stream->capture : nullptr;
  if (event->capture != nullptr) event->nodes = stream->last_nodes;
  event->milliseconds = ++recorded;
  return in_context();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return client().busy || client().busy_streams.contains(event->stream) ? cudaErrorNotReady : in_context();
}

cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return cudaDeviceSynchronize(); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  require(start->timed && end->timed, "an event that is timed was made without timing");
  *milliseconds = static_cast<float>(end->milliseconds - start->milliseconds);
  return cudaEventQuery(end);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  client().waits.emplace_back(stream, event->stream);
  if (event->capture != nullptr) {
    event->capture->streams.insert(stream);
    stream->capture = event->capture;
    stream->last_nodes.insert(event->nodes.begin(), event->nodes.end());
  } else if (client().captures > 0 && stream->capture != nullptr) {
    return cudaErrorStreamCaptureIsolation;
  }
  return in_context();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  require(stream->capture == nullptr, "a stream is captured twice");
  require(mode != cudaStreamCaptureModeGlobal, "a global capture forbids calls in the host program's threads");
  stream->capture = new CUgraph_st{.streams = {stream}};
  ++client().captures;
  return in_context();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t /*function*/, void* /*argument*/) {
  require(stream->capture == nullptr, "a captured stream is held up to be timed");
  return in_context();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return in_context();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::unique_ptr<CUgraph_st> captured(stream->capture);
  std::set<size_t> joined = stream->last_nodes;
  for (size_t node = captured->nodes.size(); node-- > 0;) {
    if (joined.contains(node)) joined.insert(captured->nodes[node].after.begin(), captured->nodes[node].after.end());
  }
  for (cudaStream_t each : captured->streams) *each = {each->context};
  --client().captures;
  if (joined.size() < captured->nodes.size()) return cudaErrorStreamCaptureUnjoined;
  ++client().graphs;
  *graph = captured.release();
  return in_context();
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long /*flags*/) {
  ++client().graphs;
  *instance = new CUgraphExec_st{*graph};
  return in_context();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t /*stream*/) {
  client().launched = instance;
  return in_context();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  --client().graphs;
  delete graph;
  return in_context();
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  --client().graphs;
  delete instance;
  return in_context();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  require(flags == cudaStreamNonBlocking, "a blocking stream holds up the host program's");
  *stream = new CUstream_st{&client().contexts[current()]};
  note_stream(*stream, (*stream)->context);
  return cudaSuccess;
}

// The rest do no work. A test that follows the work defines its own, which take their place.

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  note_stream(stream, nullptr);
  delete stream;
  return in_context();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  issue(stream, "wait");
  return in_context();
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* /*address*/) {
  attributes->type = cudaMemoryTypeUnregistered;
  return in_context();
}

cudaError_t cudaMemcpyAsync(void* to, const void* /*from*/, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  if (kind == cudaMemcpyDeviceToHost) std::memset(to, server().read_byte, bytes);
  return in_context();
}

cudaError_t cudaLaunchKernel(const void* function, dim3 /*grid*/, dim3 /*block*/, void** arguments, size_t shared,
                             cudaStream_t stream) {
  if (shared > 48 << 10) {
    const std::lock_guard lock(shared_limits_mutex);
    require(shared <= shared_limits[{current(), function}], "a launch takes more shared memory than its kernel may");
  }
  issue(stream, "kernel");
  const bool proves_the_card = arguments[0] == nullptr;
  while (server().holds_jobs && !proves_the_card) pause();
  return card(current()).launch_failure;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* /*handle*/) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t*,
                                              int* count) {
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*, cublasLtMatrixLayout_t,
                              const void*, cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t,
                              void*, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void*, size_t,
                              cudaStream_t stream) {
  issue(stream, "product");
  return CUBLAS_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* /*handle*/) { return CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t /*handle*/, cudaStream_t /*stream*/) { return CUDNN_STATUS_SUCCESS; }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
