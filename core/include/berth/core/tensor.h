#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "berth/core/shape.h"
#include "berth/kernels/dtype.h"
#include "berth/placement/device.h"

namespace berth {

struct TensorImpl;
struct TensorIndex;

// A handle to a strided array on a device. Copies of the handle share everything; views share the memory. Threads may
// read a tensor together, while writing it or running backward() through it needs it alone.
class Tensor {
 public:
  // Holds nothing. Only defined() may be called on it.
  Tensor() = default;
  explicit Tensor(std::shared_ptr<TensorImpl> impl) : impl_(std::move(impl)) {}
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  // Assigning to a variable makes it a handle of another tensor.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;
  // Assigning to a temporary, as in `x[0] = y` or `x[mask] = 0`, writes the elements. Autograd follows the write in
  // `x`. A backward() through another view of the written elements throws.
  void operator=(const Tensor& values) &&;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  void operator=(Number value) && {
    std::is_integral_v<Number> ? assign_integer(static_cast<int64_t>(value)) : assign_real(static_cast<double>(value));
  }

  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const;
  const Shape& strides() const;  // In elements.
  int rank() const { return shape().rank(); }
  int64_t size(int axis) const;  // A negative axis counts from the end.
  int64_t numel() const { return shape().numel(); }
  DType dtype() const;
  const Device& device() const;
  bool is_contiguous() const;

  // These wait for the device, and give the elements in row-major order.
  float item() const;
  std::vector<float> to_vector() const;               // Converted to float32.
  void read(std::span<std::byte> destination) const;  // In the tensor's own dtype; the size must match.
  // The exact elements of an integer or bool tensor, which float32 holds only up to 2^24. to_integers() throws
  // InvalidArgument if one does not fit int32.
  std::vector<int32_t> to_integers() const;
  std::vector<int64_t> to_int64s() const;

  // Indexes as PyTorch does: x[-1], x[indices], x[x > 0], x[{Slice(), 0}], x[{kEllipsis, Slice(1, {}, 2)}]. Numbers and
  // slices give a view, and tensors give a copy. A mask waits for the device, since it decides the result's shape.
  Tensor operator[](const TensorIndex& index) const;
  Tensor operator[](std::initializer_list<TensorIndex> indices) const;

  // A contiguous copy, which autograd follows.
  Tensor clone() const;

  // Writes in place. `source` is broadcast, converted and moved as needed. Autograd does not follow these: if `source`
  // requires a gradient, or this is an op's result that does, a backward() through the written values throws. Use
  // detach() or a NoGradScope to write constants, and stack(), concat() or where() to keep the gradient.
  void copy_from(const Tensor& source) const;
  void fill(double value) const;

  bool requires_grad() const;
  // Makes a floating tensor that no op produced a leaf that gathers gradients, or stops that. It keeps its grad().
  const Tensor& set_requires_grad(bool required = true) const;
  // The gradient that a leaf has gathered; not defined before the first backward(). There are no second-order
  // gradients, so a backward() through a value that was computed from it throws, unless it was detached.
  Tensor grad() const;
  // The same memory, outside autograd.
  Tensor detach() const;
  // Adds the gradient to every leaf's grad() and frees what was saved for it. `seed` is this tensor's own gradient, and
  // may be left out if it has one element. With `retain_graph` nothing is freed, so backward() can go there again.
  void backward(const Tensor& seed = {}, bool retain_graph = false) const;

  // Copies a leaf's values to `memory` and makes every handle and view of it use that from now on, and likewise for
  // its gradient if `gradient_memory` is given. Both are contiguous, with the leaf's shape, dtype and device.
  void relocate(const Tensor& memory, const Tensor& gradient_memory = {}) const;

  // Throws InvalidArgument if the tensor is not defined.
  TensorImpl& impl() const;

 private:
  void assign_integer(int64_t value) const;
  void assign_real(double value) const;

  std::shared_ptr<TensorImpl> impl_;
};

// Python's begin:end:step. Negative bounds count from the end, bounds past an end stop there, and the step is positive.
struct Slice {
  explicit Slice(std::optional<int64_t> begin = {}, std::optional<int64_t> end = {}, int64_t step = 1)
      : begin(begin), end(end), step(step) {}

  std::optional<int64_t> begin;
  std::optional<int64_t> end;
  int64_t step;
};

// Python's `...` and `None`.
enum IndexMarker : uint8_t { kEllipsis, kNewAxis };

// One item between a tensor's brackets. A tensor is int32 or int64 indices, or a uint8 or bool mask.
struct TensorIndex {
  // NOLINTBEGIN(google-explicit-constructor)
  template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
  TensorIndex(Integer value) : position(static_cast<int64_t>(value)) {}
  TensorIndex(const Slice& value) : slice(value) {}
  TensorIndex(IndexMarker value) : marker(value) {}
  TensorIndex(Tensor value) : tensor(std::move(value)) {}
  // NOLINTEND(google-explicit-constructor)

  // One of these is set.
  std::optional<int64_t> position;
  std::optional<Slice> slice;
  std::optional<IndexMarker> marker;
  Tensor tensor;
};

// Whether writing one could change the other.
bool overlap(const Tensor& a, const Tensor& b);

// Prints as NumPy does, on one line: [[22. 28.] [49. 64.]]
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

// While one lives, this thread's ops record nothing for backward().
class NoGradScope {
 public:
  NoGradScope();
  ~NoGradScope();
  NoGradScope(const NoGradScope&) = delete;
  NoGradScope& operator=(const NoGradScope&) = delete;

 private:
  bool was_enabled_;
};

}  // namespace berth
