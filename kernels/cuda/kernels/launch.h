#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <span>

#include "kernels/cuda/kernels/entry_points.h"

namespace berth::kernels::cuda {

// A stream, and what it takes to know whether its next kernel may be launched dependently. One thread uses it.
struct LaunchStream {
  cudaStream_t handle = nullptr;
  bool launches_dependently = false;
  // Whoever gives the stream anything else clears this.
  bool ends_with_own_kernel = false;
};

// The function must begin with wait_for_previous_kernel().
void start_kernel(const void* function, dim3 grid, dim3 block, size_t shared_bytes, void** arguments,
                  LaunchStream& stream);

// Launches Berth's own GPU functions. Its device must be current for every call. Thread-safe.
class OwnKernels {
 public:
  // Proves on `stream` that a kernel runs.
  explicit OwnKernels(cudaStream_t stream);
  ~OwnKernels();
  OwnKernels(const OwnKernels&) = delete;
  OwnKernels& operator=(const OwnKernels&) = delete;

  void launch(const EntryPoints& functions, const void* arguments, std::span<std::byte> scratch, LaunchStream& stream);

  // kTickets counters in device memory, for arrives_last(). No other stream has them, so one kernel uses them at a
  // time. That also holds for graphs, as long as those that were captured on a stream are launched on one stream.
  unsigned* tickets(cudaStream_t stream);

 private:
  unsigned* ticket_sets_ = nullptr;
  std::map<cudaStream_t, unsigned*> tickets_;
};

}  // namespace berth::kernels::cuda
