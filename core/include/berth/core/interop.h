// Memory shared with other code, without a copy: by pointer, with Eigen, and through DLPack.
//
// Berth cannot see a write that is made behind its back, so do not change memory between a forward pass that reads it
// and backward(). On a GPU, finish your own work on the memory before Berth's next op, which runs on its own stream.
#pragma once

#include <optional>
#include <span>
#include <type_traits>

#include "berth/core/tensor.h"

struct DLManagedTensor;  // Of <dlpack/dlpack.h>.

namespace berth {

template <class T>
concept Element = std::is_same_v<T, float> || std::is_same_v<T, uint8_t> || std::is_same_v<T, int32_t> ||
    std::is_same_v<T, int64_t> || std::is_same_v<T, bool>;

template <Element T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>     ? DType::kFloat32
                                  : std::is_same_v<T, uint8_t> ? DType::kUInt8
                                  : std::is_same_v<T, int32_t> ? DType::kInt32
                                  : std::is_same_v<T, int64_t> ? DType::kInt64
                                                               : DType::kBool;

struct WrapOptions {
  std::optional<Shape> strides;  // In elements, and not negative. Row-major if left out.
  std::optional<Device> device;  // Where the memory is: the CPU if left out, whatever the scope.
  // Let go when no tensor uses the memory any more and the device has finished with it. Without an owner, keep the
  // memory alive until then yourself.
  std::shared_ptr<const void> owner;
};

// A tensor over memory that is not Berth's, and so counts toward no limit. `data` is aligned to its element.
Tensor wrap(void* data, const Shape& shape, DType dtype, const WrapOptions& options = {});
template <Element T>
Tensor wrap(T* data, const Shape& shape, const WrapOptions& options = {}) {
  return wrap(data, shape, kDTypeOf<T>, options);
}

// The same for an Eigen matrix, array, map or block, in either storage order. The shape is [rows, cols].
template <class Matrix>
requires(std::is_lvalue_reference_v<Matrix> || !requires(Matrix & m) { m.conservativeResize(0, 0); }) Tensor
    wrap_matrix(Matrix&& matrix) {
  return wrap(matrix.data(), {matrix.rows(), matrix.cols()},
              {.strides = Shape{matrix.rowStride(), matrix.colStride()}});
}

enum class Access : bool { kRead, kWrite };

// Waits for the tensor's device, and gives the address there of its first element, for as long as the tensor lives.
// After kWrite, backward() refuses values that were saved earlier. An optimizer that is made later leaves a parameter
// at that address, at the cost of two copies in each step, and refuses one whose gradient's address was taken.
void* address_of(const Tensor& tensor, Access access);
// The same, but throws InvalidArgument unless the tensor is contiguous, on a CPU and of `dtype`.
void* host_address_of(const Tensor& tensor, Access access, DType dtype);
// The same without waiting, for work that is itself ordered behind the device's. It issues the launches that a
// captured step holds, so call it just before that work, and do not keep the address.
void* queued_address_of(const Tensor& tensor, Access access);

// The elements of a contiguous tensor on a CPU: elements<const float>(x) to read, elements<float>(x) to write.
template <class T>
std::span<T> elements(const Tensor& tensor) {
  const Access access = std::is_const_v<T> ? Access::kRead : Access::kWrite;
  return {static_cast<T*>(host_address_of(tensor, access, kDTypeOf<std::remove_const_t<T>>)),
          static_cast<size_t>(tensor.numel())};
}

// Takes over `managed`, and calls its deleter when done with it. If this throws, the caller still owns it.
Tensor from_dlpack(DLManagedTensor* managed);
// Waits for the device. The memory lives at least until the receiver calls the deleter.
DLManagedTensor* to_dlpack(const Tensor& tensor);

// Copies host memory over the start of a contiguous tensor, without waiting for the device. `bytes` may be reused on
// return. Throws InvalidArgument if they do not fit.
void upload(const Tensor& destination, std::span<const std::byte> bytes);

}  // namespace berth
