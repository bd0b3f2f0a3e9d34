#include "kernels/cuda/device/streams.h"

#include "kernels/cuda/device/status.h"

namespace berth::kernels::cuda {
std::mutex& capture_mutex() {
  static auto& mutex = *new std::mutex;  // Never destroyed: pools may end at exit.
  return mutex;
}

StreamPointer make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

EventPointer make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return {event, cudaEventDestroy};
}

void record_event(const EventPointer& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "order two streams");
}

void wait_for_event(cudaStream_t stream, const EventPointer& event) {
  check(cudaStreamWaitEvent(stream, event.get(), cudaEventWaitDefault), "order two streams");
}

Streams::Streams() : main_(make_stream()), side_(make_stream()), forked_(make_event()), joined_(make_event()) {}

cudaStream_t Streams::fork() const {
  record_event(forked_, main());
  wait_for_event(side_.get(), forked_);
  return side_.get();
}

void Streams::join() const {
  record_event(joined_, side_.get());
  wait_for_event(main(), joined_);
}

void Streams::synchronize() const {
  for (cudaStream_t stream : {side_.get(), main()}) check(cudaStreamSynchronize(stream), "finish the GPU's work");
}

}  // namespace berth::kernels::cuda
