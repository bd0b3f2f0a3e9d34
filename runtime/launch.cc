#include "runtime/launch.h"

#include <algorithm>

#include "berth/runtime/aside.h"
#include "kernels/backend.h"
#include "placement/registry.h"
#include "placement/switches.h"
#include "runtime/launch_queue.h"
#include "runtime/op_observer.h"
#include "runtime/side_stream.h"

namespace berth::runtime {
namespace {

Aside* aside_on(const Device& device) {
  return runtime::asides.load(std::memory_order_relaxed) != 0 ? Aside::issuing_on(device) : nullptr;
}

// Scratch memory for one kernel: all that it wants if that fits, and otherwise the most of a few smaller sizes.
class Scratch {
 public:
  Scratch(const Device& device, kernels::ScratchNeed need) : device_(device) {
    if (take_most(need.wanted, need.for_tuning, &Allocator::allocate_if_free)) return;
    if (take_most(need.least, need.wanted, &Allocator::try_allocate)) return;
    size_ = need.least;
    block_ = device.allocator().allocate(size_, MemoryUse::kScratch);
  }
  ~Scratch() { deallocate(device_, block_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(block_.data), size_}; }

 private:
  // False unless it got more than `least`.
  bool take_most(size_t least, size_t most, decltype(&Allocator::try_allocate) allocate) {
    constexpr size_t kSmallestStep = 4096;
    for (size_t extra = most > least ? most - least : 0; extra > 0; extra = extra > kSmallestStep ? extra / 2 : 0) {
      size_ = least + extra;
      if (const auto block = (device_.allocator().*allocate)(size_, MemoryUse::kScratch, Stream::kDefault)) {
        block_ = *block;
        return true;
      }
    }
    return false;
  }

  Device device_;
  Block block_;
  size_t size_ = 0;
};

// Calls check(scratch memory), which runs on the device at once.
template <class Check>
void run_check(const Device& device, const kernels::CheckNeed& need, const Check& check) {
  {
    const Scratch scratch(device, {need.bytes, need.bytes, need.for_tuning});
    // Only now, since work that is held back may use the scratch memory.
    device.state().issue_held();
    check(scratch.bytes());
  }
  // The check has loaded code.
  device.allocator().enforce_limit();
}

// Each once, since logical devices may share one.
std::vector<kernels::Backend*> backends_of(std::span<const Device> devices) {
  std::vector<kernels::Backend*> backends;
  for (const Device& device : devices) {
    kernels::Backend* backend = &device.backend();
    if (std::find(backends.begin(), backends.end(), backend) == backends.end()) backends.push_back(backend);
  }
  return backends;
}

}  // namespace

void will_allocate(const Device& device, size_t bytes) {
  if (LaunchQueue* queue = CaptureScope::queue_for(device)) queue->note_allocation(bytes);
}

void deallocate(const Device& device, Block block) noexcept {
  Aside* aside = aside_on(device);
  aside != nullptr ? aside->keep(block) : device.allocator().deallocate(block);
}

void launch(const Device& device, const kernels::Kernel& kernel) {
  kernels::Backend& backend = placement::backend_for_queries(device);
  kernels::ScratchNeed need = backend.scratch_need(kernel);
  if (need.check.bytes != 0) {
    run_check(device, need.check, [&](std::span<std::byte> scratch) { backend.check_kernel(kernel, scratch); });
    need = backend.scratch_need(kernel);
  }
  LaunchQueue* queue = CaptureScope::queue_for(device);
  const auto run = [&](std::span<std::byte> scratch) {
    const kernels::Command command{&kernel, scratch, aside_on(device) != nullptr};
    const auto issue = [&] {
      if (queue != nullptr) return need.loads_code ? queue->issue_now(command) : queue->hold(command);
      // Only now, since work that another thread holds may have used the scratch memory.
      device.state().issue_held();
      kernels::issue(backend, command);
    };
    OpObserver* observer = placement::is_observed() ? OpObserver::innermost() : nullptr;
    observer != nullptr ? observer->launch(device, command, std::cref(issue)) : issue();
  };
  const bool needs_none = need.least == 0 && need.wanted == 0 && need.for_tuning == 0;
  needs_none ? run({}) : run(Scratch(device, need).bytes());
  if (need.loads_code) device.allocator().enforce_limit();
}

bool fuses(const Device& device, DType dtype) { return placement::backend_for_queries(device).fuses(dtype); }

kernels::ConvFusion conv_fusion(const Device& device, const kernels::ConvShape& shape, DType dtype) {
  kernels::Backend& backend = placement::backend_for_queries(device);
  const kernels::ConvFusion fusion = backend.conv_fusion(shape, dtype);
  if (fusion.check.bytes == 0) return fusion;
  run_check(device, fusion.check, [&](std::span<std::byte> scratch) { backend.check_fusion(shape, dtype, scratch); });
  return backend.conv_fusion(shape, dtype);
}

kernels::Support support(const Device& device, const kernels::Kernel& kernel) {
  kernels::Backend& backend = placement::backend_for_queries(device);
  kernels::Support answer = backend.support(kernel);
  while (answer.check_bytes != 0) {
    run_check(device, {answer.check_bytes},
              [&](std::span<std::byte> scratch) { backend.check_support(kernel, scratch); });
    answer = backend.support(kernel);
  }
  return answer;
}

int64_t block_elements(const Device& device) { return placement::backend_for_queries(device).block_elements(); }

int64_t packed_weight_floats(const Device& device, const kernels::InferenceConv& kernel) {
  return placement::backend_for_queries(device).packed_weight_floats(kernel);
}

std::string kernel_choices(std::span<const Device> devices) {
  std::string lines;
  for (kernels::Backend* backend : backends_of(devices)) lines += backend->kernel_choices();
  return lines;
}

void use_kernel_choices(std::span<const Device> devices, std::string_view lines) {
  for (kernels::Backend* backend : backends_of(devices)) backend->use_kernel_choices(lines);
  outdate_graphs();
}

}  // namespace berth::runtime
