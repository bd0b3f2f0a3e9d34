// What PyTorch needs of the CUDA runtime beyond the fake driver, in order to allocate, use streams and capture graphs.
#include <cuda_runtime_api.h>

#include "kernels/cuda/device/context.h"
#include "tests/support/fake_gpu/server.h"

namespace fake = berth::fake;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaSetDevice(int device) {
  static auto& contexts = *new std::map<int, berth::kernels::cuda::Context>;
  contexts.try_emplace(device, device);
  fake::context_stack() = {&fake::client().contexts[device]};
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (fake::context_stack().empty()) cudaSetDevice(0);
  *device = static_cast<int>(fake::context_stack().back() - fake::client().contexts);
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  *active = fake::client().contexts[device].holders;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = *greatest = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status =
      stream != nullptr && stream->capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  cudaStreamIsCapturing(stream, status);
  if (*status == cudaStreamCaptureStatusNone) return cudaSuccess;
  if (id != nullptr) *id = reinterpret_cast<uintptr_t>(stream->capture);
  if (graph != nullptr) *graph = stream->capture;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return cudaSuccess; }

// For the test: the device's work is unfinished until the next wait.
void fake_be_busy() { fake::client().busy = true; }
size_t fake_process_bytes() { return fake::client().entries[0]->bytes; }

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
