// Gives work to a device. Every kernel and copy passes through here, so that the placement log, the profiler and
// capture see it. Thread-safe. Failures are DeviceError and OutOfMemory.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "berth/placement/device.h"

namespace berth {

struct Block;
namespace kernels {
class Kernel;
struct ConvFusion;
struct ConvShape;
struct Support;
struct InferenceConv;
}  // namespace kernels

namespace runtime {

// Issues a kernel, with scratch memory from the device's allocator.
void launch(const Device& device, const kernels::Kernel& kernel);
// To be called before a tensor takes memory, so that a captured step can give it the address that it had last time.
void will_allocate(const Device& device, size_t bytes);
// As Backend's. conv_fusion() first has the back end check a layer's kernels, if it asks to.
bool fuses(const Device& device, DType dtype);
kernels::ConvFusion conv_fusion(const Device& device, const kernels::ConvShape& shape, DType dtype);
// As Backend's. support() first has the back end check the kernel, if it asks to.
kernels::Support support(const Device& device, const kernels::Kernel& kernel);
int64_t block_elements(const Device& device);
int64_t packed_weight_floats(const Device& device, const kernels::InferenceConv& kernel);
// Gives a block back to the device's allocator, once no work on the side stream can use it.
void deallocate(const Device& device, Block block) noexcept;

// Copies to and from the device's `memory`, which copy_counts() counts. Host memory may be reused on return.
void upload(const Device& device, void* memory, const void* host, size_t bytes);
void download(const Device& device, void* host, const void* memory, size_t bytes);
void receive(const Device& device, void* memory, const Device& source, const void* source_memory, size_t bytes);

// The kernels that tuning has chosen on these devices, as lines of text, and the way to make them choose so again.
std::string kernel_choices(std::span<const Device> devices);
void use_kernel_choices(std::span<const Device> devices, std::string_view lines);

}  // namespace runtime
}  // namespace berth
