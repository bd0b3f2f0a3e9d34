#pragma once

#include <memory>
#include <span>
#include <vector>

#include "berth/core/tensor.h"

namespace berth {

// kAvoid copies nothing from the CPU, and so takes no memory. The tensors must then not change until the result has
// been read.
enum class HostCopy : bool { kAlways, kAvoid };

// A tensor's values at one moment, in host memory that belongs to no device and counts toward no limit. Nothing changes
// them, so copies of this share the memory, and any thread may read it.
class HostTensor {
 public:
  const Shape& shape() const { return shape_; }
  int64_t numel() const { return shape_.numel(); }
  DType dtype() const { return dtype_; }
  // As Tensor::read does.
  void read(std::span<std::byte> destination) const;

 private:
  friend std::vector<HostTensor> copy_to_host(std::span<const Tensor> tensors, HostCopy copy);

  std::shared_ptr<const std::byte[]> memory_;
  int64_t offset_ = 0;  // In bytes.
  Shape shape_;
  Shape strides_;
  DType dtype_ = DType::kFloat32;
};

// Waits for the devices, and runs no kernel. Views that lie side by side in one buffer, as an optimizer's do, take one
// copy together, whatever their strides. All that lies between a view's first element and its last is copied.
std::vector<HostTensor> copy_to_host(std::span<const Tensor> tensors, HostCopy copy = HostCopy::kAlways);

}  // namespace berth
