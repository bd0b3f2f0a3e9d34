// A tensor's insides, and the views and kernel operands made from them. Nothing here is placed or seen by autograd.
#pragma once

#include <functional>
#include <optional>

#include "berth/core/tensor.h"
#include "core/tensor/storage.h"
#include "kernels/shared/lane.h"

namespace berth {

struct Node;
struct Origin;
struct Recompute;
struct Subscript;

// Why autograd cannot give the right gradient of a tensor. Results inherit it, and backward() throws if it finds one.
enum class Undifferentiable : uint8_t {
  kNo,
  kGradient,      // It was computed from a grad().
  kCopiedInto,    // copy_from() gave it values that require a gradient.
  kOverwritten,   // It is an op's result, and was then written in place.
  kOutputBuffer,  // An op wrote its result there through `into`.
  kInitialValue,  // A module made a parameter from a copy of it.
  kStaleView,     // An assignment changed its memory, and autograd followed that for another view alone.
};

struct TensorImpl {
  TensorImpl(std::shared_ptr<Storage> storage, int64_t offset, const Shape& shape, const Shape& strides, DType dtype,
             std::shared_ptr<Node> node = nullptr)
      : storage(std::move(storage)),
        offset(offset),
        shape(shape),
        strides(strides),
        dtype(dtype),
        node(std::move(node)) {}
  ~TensorImpl() { leave_aliases(); }
  TensorImpl(const TensorImpl&) = delete;
  TensorImpl& operator=(const TensorImpl&) = delete;

  // A storage lists the tensors that share it, so that they can follow when a parameter moves, and learn of writes that
  // autograd does not follow. view() lists a tensor and its view, unless the tensor is internal.
  void join_aliases();
  void leave_aliases();

  // The stride of an axis that counts from the end, or zero where broadcasting repeats the tensor.
  int64_t step_along(int axis) const { return axis < -shape.rank() || shape[axis] == 1 ? 0 : strides[axis]; }

  std::shared_ptr<Storage> storage;
  int64_t offset;  // In elements.
  Shape shape;
  Shape strides;
  DType dtype;
  std::shared_ptr<Node> node;         // Set if the tensor requires a gradient.
  std::shared_ptr<Node> paused_leaf;  // The node of a leaf that no longer does, which keeps its gradient.
  Undifferentiable undifferentiable = Undifferentiable::kNo;
  bool is_into = false;      // It is an op's result, in memory that the caller gave.
  bool is_internal = false;  // No user holds it. Its views are internal too.
  bool is_listed = false;
  TensorImpl* previous_alias = nullptr;
  TensorImpl* next_alias = nullptr;
  // Gives the values again, as they were at this version of the storage.
  std::shared_ptr<const Recompute> recipe;
  uint64_t recipe_version = 0;
  std::weak_ptr<Origin> origin;                // Set on the results of costly ops, for as long as their node lives.
  std::shared_ptr<const Subscript> subscript;  // Set on the result of [], so that assigning to it can write back.
};

Shape packed_strides(const Shape& shape);

Tensor allocate(const Device& device, const Shape& shape, DType dtype, MemoryUse use = MemoryUse::kActivations);
inline Tensor allocate_like(const Tensor& x) { return allocate(x.device(), x.shape(), x.dtype()); }

// `offset` counts from x's first element.
Tensor view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset = 0);
// The same memory, as a tensor that is in no list of aliases.
Tensor internal_view(const Tensor& x);
Tensor narrow(const Tensor& x, int axis, int64_t begin, int64_t size);
Tensor permuted(const Tensor& x, const Shape& axes);
// The strides with which `x` reads as a tensor of `shape`, if it broadcasts to that.
std::optional<Shape> broadcast_strides(const Tensor& x, const Shape& shape);

Footprint footprint(const TensorImpl& x);
inline Footprint footprint(const Tensor& x) { return footprint(x.impl()); }

// Calls `visit` for `x`, and for each listed tensor that overlaps it. The list is locked meanwhile, so `visit` must
// neither make nor destroy a tensor.
void for_each_alias(const Tensor& x, const std::function<void(TensorImpl&)>& visit);

// Runs the deferred writes that must come before a use of `x`. See deferred_write.h. buffer() and note_write() call it.
enum class Need : uint8_t { kAddress, kWrite };
void run_deferred_writes(const Tensor& x, Need need);
inline void will_use(const Tensor& x, Need need) {
  if (x.impl().storage->deferred().has_any) run_deferred_writes(x, need);
}

// To be called for every write to memory that an earlier op may have saved.
void note_write(const Tensor& x);

// Null for an undefined tensor. Bool is labelled uint8.
kernels::Buffer buffer(const Tensor& x);
template <class T = float>
T* data(const Tensor& x) {
  return static_cast<T*>(buffer(x).data);
}

// Seen as a matrix, a tensor has a column for each index of its last axis.
inline int64_t cols(const Tensor& x) { return x.rank() == 0 ? 1 : x.shape()[-1]; }
int64_t rows(const Tensor& x);
bool is_matrix(const Tensor& x);
// `x` is a matrix, or undefined.
kernels::Matrix matrix(const Tensor& x);

}  // namespace berth
