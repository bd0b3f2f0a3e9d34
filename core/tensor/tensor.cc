#include "berth/core/tensor.h"

#include <utility>

#include "core/autograd/in_place.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/tensor/relocation.h"
#include "runtime/launch.h"

namespace berth {
namespace {

template <class T>
std::vector<T> read_integers(const Op& op, const Tensor& x, DType dtype) {
  op.require(!is_floating(x.dtype()), "the tensor is {}, expected an integer dtype or bool", x);
  std::vector<T> values(x.numel());
  converted(x, dtype).read(std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace

TensorImpl& Tensor::impl() const {
  if (!impl_) throw InvalidArgument("an undefined tensor was used");
  return *impl_;
}

const Shape& Tensor::shape() const { return impl().shape; }
const Shape& Tensor::strides() const { return impl().strides; }
int64_t Tensor::size(int axis) const { return shape()[Op("size", device()).axis(*this, axis)]; }
DType Tensor::dtype() const { return impl().dtype; }
const Device& Tensor::device() const { return impl().storage->device(); }

float Tensor::item() const {
  Op("item", device()).require(numel() == 1, "the tensor has shape {}, expected one element", shape());
  return to_vector()[0];
}

std::vector<float> Tensor::to_vector() const {
  std::vector<float> values(numel());
  Tensor source = *this;
  if (dtype() != DType::kFloat32) {
    const Op op("to_vector", device());
    source = allocate(device(), shape(), DType::kFloat32);
    copy(source, *this);
  }
  source.read(std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<int32_t> Tensor::to_integers() const {
  const Op op("to_integers", device());
  if (dtype() != DType::kInt64) return read_integers<int32_t>(op, *this, DType::kInt32);
  const std::vector<int64_t> values = to_int64s();
  for (const int64_t value : values) {
    op.require(std::in_range<int32_t>(value), "the tensor holds {}, which does not fit int32; use to_int64s()", value);
  }
  return {values.begin(), values.end()};
}

std::vector<int64_t> Tensor::to_int64s() const {
  return read_integers<int64_t>(Op("to_int64s", device()), *this, DType::kInt64);
}

Tensor Tensor::clone() const {
  BERTH_TRACE_OP("clone", clone(), *this);
  const Op op({"clone", "Identity"}, *this);
  const Tensor input = op.input(*this, "the tensor");
  Tensor result = berth::clone(input);
  if (Op::records({input})) op.record(result, {input}, [](const Tensor& dy, Gradients& inputs) { inputs.give(0, dy); });
  return result;
}

void Tensor::read(std::span<std::byte> destination) const {
  const Op op("read", device());
  const size_t bytes = numel() * size_of(dtype());
  op.require(destination.size() == bytes, "the destination has {} bytes, expected {} for {}", destination.size(), bytes,
             *this);
  runtime::download(device(), destination.data(), buffer(as_packed(*this)).data, bytes);
}

void Tensor::copy_from(const Tensor& source) const {
  const Op op("copy_from", device());
  const Tensor from = op.input(source.defined() ? internal_view(source) : source, "the source");
  op.require(broadcast_strides(from, shape()).has_value(), "shape {} does not broadcast to {}", from.shape(), shape());
  for (int axis = -rank(); axis < 0; ++axis) {
    op.require(impl().step_along(axis) != 0 || from.impl().step_along(axis) == 0 || numel() <= 1 || shape()[axis] == 1,
               "the tensor is broadcast, so its elements share memory; write to a contiguous() copy");
  }
  account_for_write(op, *this, source);
  copy(*this, overlap(from, *this) ? berth::clone(from) : from);
  note_write(*this);
}

void Tensor::fill(double value) const {
  const Op op("fill", device());
  account_for_write(op, *this, {});
  berth::fill(*this, value);
  note_write(*this);
}

bool Tensor::requires_grad() const { return impl().node != nullptr; }

const Tensor& Tensor::set_requires_grad(bool required) const {
  const Op op("set_requires_grad", device());
  std::shared_ptr<Node>& node = impl().node;
  op.require(!node || node->is_leaf(), "the tensor is an op's result; detach() it first");
  op.require(!required || is_floating(dtype()), "the tensor is {}, expected a floating dtype", *this);
  if (required == requires_grad()) return *this;
  std::swap(node, impl().paused_leaf);
  if (required && !node) node = std::make_shared<Node>(*this);
  leaf_of(*this)->is_paused = !required;
  if (required) impl().undifferentiable = Undifferentiable::kNo;
  return *this;
}

Tensor Tensor::grad() const {
  const Node* leaf = leaf_of(*this);
  return leaf != nullptr ? leaf->grad : Tensor();
}

Tensor Tensor::detach() const { return view(*this, shape(), strides()); }

void Tensor::backward(const Tensor& seed, bool retain_graph) const {
  const Op op("backward", device());
  require_differentiable(op, *this);
  op.require(requires_grad(), "the tensor depends on nothing that requires a gradient, or was made in a NoGradScope");
  if (seed.defined()) {
    op.require(broadcast_strides(seed, shape()).has_value(), "the seed has shape {}, expected {}", seed.shape(),
               shape());
  } else {
    op.require(numel() == 1, "the tensor has shape {}, expected one element or a seed", shape());
  }
  run_backward(*this, seed, retain_graph);
}

void Tensor::relocate(const Tensor& memory, const Tensor& gradient_memory) const {
  const Op op("relocate", device());
  const auto check = [&](const Tensor& target, std::string_view role) {
    op.will_write(target, role, dtype(), shape());
    op.require(target.is_contiguous(), "{} has strides {}, expected a contiguous tensor", role, target.strides());
  };
  op.require(!requires_grad() || impl().node->is_leaf(), "the tensor is an op's result, expected a leaf");
  check(memory, "the memory");
  if (gradient_memory.defined()) {
    op.require(requires_grad(), "the tensor requires no gradient");
    check(gradient_memory, "the gradient's memory");
  }
  move_with_views(op, *this, memory);
  if (gradient_memory.defined()) move_gradient(op, *this, gradient_memory);
}

}  // namespace berth
