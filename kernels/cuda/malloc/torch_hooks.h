// The functions that berth.allocator gives to PyTorch's CUDAPluggableAllocator. Their types are those in PyTorch's
// torch/csrc/cuda/CUDAPluggableAllocator.h. PyTorch calls them from C++, and turns what they throw into Python's
// errors.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "berth/allocator/c_api.h"

namespace berth::kernels::cuda {

using TorchPoolId = std::pair<unsigned long long, unsigned long long>;

extern "C" {

// Finds PyTorch's out-of-memory exception, in a loaded library or in those that it needs. Null means the program.
berth_status berth_torch_attach(const char* library);

// Throws c10::OutOfMemoryError, which PyTorch's convolutions catch in order to try a smaller workspace.
void* berth_torch_malloc(size_t bytes, int device, cudaStream_t stream);
void berth_torch_free(void* pointer, size_t bytes, int device, cudaStream_t stream);
void berth_torch_record_stream(void* pointer, cudaStream_t stream);
void berth_torch_empty_cache();
// Always throws. Without this hook, PyTorch would ignore a fraction that the program sets through it.
void berth_torch_set_memory_fraction(double fraction, int device);

void berth_torch_begin_pool(int device, TorchPoolId id, std::function<bool(cudaStream_t)> covers);
void berth_torch_end_pool(int device, TorchPoolId id);
void berth_torch_release_pool(int device, TorchPoolId id);
}

}  // namespace berth::kernels::cuda
