#include "kernels/cuda/cuda_backend.h"

#include "kernels/cuda/device/device_memory.h"
#include "kernels/cuda/device/staging.h"
#include "kernels/cuda/device/status.h"
#include "kernels/cuda/graph/graph_maker.h"
#include "kernels/shared/kernel.h"

namespace berth::kernels::cuda {
namespace {

// All that needs the device to be current when it is made and destroyed.
struct Queue {
  Queue(const Context& context, int ordinal, int generation, const Switches& switches)
      : runners(ordinal, generation >= 8, switches.fusion, streams.main()),
        launcher(runners, generation),
        graphs(context, launcher, runners, switches) {
    // With unified addressing, which every 64-bit process has, kernels reach this memory by the host's own pointer.
    void* pinned = nullptr;
    check(cudaHostAlloc(&pinned, sizeof(uint64_t), cudaHostAllocMapped), "pin host memory");
    fault_word.reset(pinned);
    *static_cast<uint64_t*>(pinned) = 0;
  }

  std::unique_ptr<void, cudaError_t (*)(void*)> fault_word{nullptr, cudaFreeHost};
  Streams streams;
  Staging staging;
  GpuRunners runners;
  Launcher launcher;
  GraphMaker graphs;
};

// An event, which the GPU stamps as its stream gets there.
class EventTimestamp final : public Timestamp {
 public:
  EventTimestamp(const Context& context, cudaStream_t stream) : context_(context) {
    const Context::Scope scope(context_);
    cudaEvent_t created = nullptr;
    check(cudaEventCreateWithFlags(&created, cudaEventDefault), kAction);
    decltype(event_) event(created, cudaEventDestroy);
    check(cudaEventRecord(created, stream), kAction);
    event_ = std::move(event);
  }

  ~EventTimestamp() override { context_.dispose_of(event_); }

  bool reached() override {
    const Context::Scope scope(context_);
    const cudaError_t status = cudaEventQuery(event_.get());
    if (status != cudaErrorNotReady) check(status, kAction);
    return status == cudaSuccess;
  }

  double seconds_since(const Timestamp& earlier) override {
    const Context::Scope scope(context_);
    cudaEvent_t start = static_cast<const EventTimestamp&>(earlier).event_.get();
    float milliseconds = 0;
    check(cudaEventSynchronize(event_.get()), kAction);
    check(cudaEventElapsedTime(&milliseconds, start, event_.get()), kAction);
    return milliseconds / 1e3;
  }

 private:
  static constexpr const char* kAction = "time the GPU's work";

  const Context& context_;
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_{nullptr, cudaEventDestroy};
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int ordinal) : ordinal_(ordinal), context_(ordinal) {
    const Context::Scope scope(context_);
    check(cudaDeviceGetAttribute(&generation_, cudaDevAttrComputeCapabilityMajor, ordinal), "describe the GPU");
    queue_ = std::make_unique<Queue>(context_, ordinal, generation_, read_switches());
  }

  ~CudaBackend() override {
    context_.dispose_of(queue_, [this] { queue_->streams.synchronize(); });
  }

  std::unique_ptr<MemorySource> create_memory_source() override {
    const Context::Scope scope(context_);
    return make_device_memory(ordinal_, stream());
  }

  // Tensor cores came with Volta, and bfloat16 with Ampere.
  DType fast_dtype() const override {
    return generation_ >= 8 ? DType::kBFloat16 : generation_ == 7 ? DType::kFloat16 : DType::kFloat32;
  }

  ScratchNeed scratch_need(const Kernel& kernel) override {
    const Context::Scope scope(context_);
    return queue_->launcher.scratch_need(kernel);
  }

  void launch(const Kernel& kernel, std::span<std::byte> scratch) override {
    const Context::Scope scope(context_);
    launch_on(stream(), kernel, scratch);
  }

  void check_kernel(const Kernel& kernel, std::span<std::byte> scratch) override {
    with_bench(scratch, [&](const TrialBench& bench) { queue_->launcher.check_kernel(kernel, bench); });
  }

  bool fuses(DType dtype) override { return queue_->launcher.fuses(dtype); }
  ConvFusion conv_fusion(const ConvShape& shape, DType dtype) override {
    return queue_->launcher.conv_fusion(shape, dtype);
  }
  void check_fusion(const ConvShape& shape, DType dtype, std::span<std::byte> scratch) override {
    with_bench(scratch, [&](const TrialBench& bench) { queue_->launcher.check_fusion(shape, dtype, bench); });
  }

  Support support(const Kernel& kernel) override { return queue_->launcher.support(kernel); }

  void check_support(const Kernel& kernel, std::span<std::byte> scratch) override {
    with_bench(scratch, [&](const TrialBench& bench) { queue_->launcher.check_support(kernel, bench); });
  }

  int64_t block_elements() const override { return kGpuBlockElements; }

  void upload(void* device, const void* host, size_t bytes) override {
    const Context::Scope scope(context_);
    queue_->staging.upload(device, host, bytes, stream());
  }

  void download(void* host, const void* device, size_t bytes) override {
    const Context::Scope scope(context_);
    if (bytes != 0) check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream()), "copy from the GPU");
    check(cudaStreamSynchronize(stream()), "finish the GPU's work");
  }

  void synchronize() override {
    const Context::Scope scope(context_);
    queue_->streams.synchronize();
  }

  bool has_side_stream() const override { return true; }

  void launch_on_side_stream(const Kernel& kernel, std::span<std::byte> scratch) override {
    const Context::Scope scope(context_);
    launch_on(queue_->streams.fork(), kernel, scratch);
  }

  void upload_on_side_stream(void* device, const void* host, size_t bytes) override {
    const Context::Scope scope(context_);
    queue_->staging.upload(device, host, bytes, queue_->streams.fork());
  }

  void join() override {
    const Context::Scope scope(context_);
    queue_->streams.join();
  }

  std::unique_ptr<Graph> make_graph(std::span<const Command> commands) override {
    const Context::Scope scope(context_);
    return queue_->graphs.make(commands, stream());
  }

  std::string_view library(const Kernel& kernel) override { return queue_->launcher.library(kernel); }

  std::unique_ptr<Timestamp> timestamp() override { return std::make_unique<EventTimestamp>(context_, stream()); }

  std::string kernel_choices() override { return queue_->runners.kernel_choices(); }
  void use_kernel_choices(std::string_view lines) override { queue_->runners.use_kernel_choices(lines); }

  uint64_t* fault_word() override { return static_cast<uint64_t*>(queue_->fault_word.get()); }

 private:
  void launch_on(cudaStream_t handle, const Kernel& kernel, std::span<std::byte> scratch) {
    LaunchStream plain{handle};
    GpuRunners::OnStream executor(queue_->runners, plain);
    queue_->launcher.launch(kernel, scratch, executor);
  }

  // Calls use(a bench on the main stream).
  template <class Use>
  void with_bench(std::span<std::byte> memory, const Use& use) {
    const Context::Scope scope(context_);
    LaunchStream plain{stream()};
    GpuRunners::OnStream executor(queue_->runners, plain);
    use(TrialBench{executor, *this, memory});
  }

  cudaStream_t stream() const { return queue_->streams.main(); }

  int ordinal_;
  int generation_ = 0;
  Context context_;
  std::unique_ptr<Queue> queue_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(int ordinal) { return std::make_unique<CudaBackend>(ordinal); }

}  // namespace berth::kernels::cuda
