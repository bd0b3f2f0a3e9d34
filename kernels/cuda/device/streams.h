#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>

namespace berth::kernels::cuda {

// Held for each capture, and by whoever waits for a whole device, since that would be an error for both.
std::mutex& capture_mutex();

using StreamPointer = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;
using EventPointer = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

// The stream neither waits for the host program's default stream nor holds it up.
StreamPointer make_stream();
// These order streams. The event cannot be timed.
EventPointer make_event();
void record_event(const EventPointer& event, cudaStream_t stream);
void wait_for_event(cudaStream_t stream, const EventPointer& event);

// An in-order stream, and a second one for work that runs aside. Their device must be current for every call,
// construction and destruction included. Thread-safe: a wait takes the event as it is at that call, and another
// thread's later record only covers more.
class Streams {
 public:
  Streams();

  cudaStream_t main() const { return main_.get(); }
  // Gives the second stream, now behind all of the main one's work so far.
  cudaStream_t fork() const;
  void join() const;
  void synchronize() const;

 private:
  StreamPointer main_;
  StreamPointer side_;
  EventPointer forked_;
  EventPointer joined_;
};

}  // namespace berth::kernels::cuda
