// The elements that a list of indices picks from a tensor.
#pragma once

#include "core/op.h"

namespace berth {

// It works on any tensor of the shape that it was made for, and so also on that tensor's gradient.
class Selection {
 public:
  Selection() = default;  // Of everything.
  // Checks the indices. A mask among them waits for its device.
  Selection(const Op& op, const Tensor& x, std::span<const TensorIndex> indices);

  bool is_view() const { return !positions_.defined(); }
  // The view that the numbers, slices and new axes give. It may be `x` itself. This and read() are recorded.
  Tensor view_of(const Tensor& x) const;
  Tensor read(const Tensor& x) const;
  // Changes the memory of `x`, and records nothing. `values` has its dtype and device.
  void write(const Op& op, const Tensor& x, const Tensor& values, bool add) const;

 private:
  struct ViewStep {
    enum Kind : uint8_t { kSelect, kSlice, kNewAxis } kind;
    int axis;
    int64_t begin = 0;
    int64_t end = 0;
    int64_t step = 1;
  };

  // The view, with the axes that tensors index side by side, and then with those joined.
  Tensor arranged(const Tensor& x) const;
  Shape joined_shape(const Shape& arranged) const;

  std::vector<ViewStep> steps_;
  Shape order_;  // Of the view's axes. Empty if they stay.
  int first_ = 0;
  int count_ = 0;
  Tensor positions_;  // Packed int32, along the joined axis.
};

// What the result of [] knows of its source.
struct Subscript {
  std::weak_ptr<TensorImpl> source;
  std::weak_ptr<TensorImpl> result;  // To count its handles.
  Selection selection;
};

}  // namespace berth
