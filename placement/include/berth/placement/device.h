#pragma once

#include <string>
#include <string_view>

#include "berth/kernels/dtype.h"

namespace berth {

class Allocator;
namespace kernels {
class Backend;
class Kernel;
}  // namespace kernels

// A handle to a logical device. Cheap to copy, thread-safe, and valid until the process ends. The device is opened, and
// takes memory, only when first used.
class Device {
 public:
  struct State;

  // Takes "/gpu:0", "cpu", "cuda:1" and the like. Throws InvalidArgument for a malformed name, and DeviceError, with
  // the reason, for a device that is not here.
  explicit Device(std::string_view name);
  explicit Device(State& state) : state_(&state) {}

  const std::string& name() const;  // "/device:GPU:0"
  const std::string& type() const;  // "GPU"
  int index() const;
  const std::string& model() const;  // "NVIDIA H100"

  // What mixed precision computes in here: float32 if no 16-bit type is faster.
  DType fast_dtype() const;
  // Waits for all work issued so far.
  void synchronize() const;

  Allocator& allocator() const;
  kernels::Backend& backend() const;
  // Issues a kernel, with scratch memory from the allocator.
  void launch(const kernels::Kernel& kernel) const;

  bool operator==(const Device&) const = default;

 private:
  State* state_;
};

}  // namespace berth
