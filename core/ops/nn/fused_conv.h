// A convolution that autograd follows, with the fused kernels wherever its back end and its neighbours allow. See
// fusion.h.
#pragma once

#include "core/ops/nn/fusion.h"
#include "kernels/backend.h"

namespace berth {

class FusedConv : public std::enable_shared_from_this<FusedConv> {
 public:
  // Null if `fusion` offers no kernel for the layer. `bias` is optional.
  static std::shared_ptr<FusedConv> make(const kernels::ConvShape& shape, const kernels::ConvFusion& fusion,
                                         const Tensor& x, const Tensor& weights, const Tensor& bias);
  // For make() alone.
  FusedConv(const kernels::ConvShape& shape, const kernels::ConvFusion& fusion, const Tensor& x, const Tensor& weights,
            const Tensor& bias);

  // Takes make()'s tensors again, and gives the result, which may not be written yet. It fills in what `origin` offers
  // to a batch norm.
  Tensor forward(const Tensor& x, const Tensor& weights, const Tensor& bias, Origin& origin);
  // The same bits again, in new memory.
  Tensor recompute() const;
  // The inputs are x, the weights and the bias.
  void backward(const Tensor& gradient, Gradients& inputs) const;

  Sources sources() const { return x_.sources(); }

 private:
  class Input;
  struct Operands;

  // Whether a plain convolution would first need another kernel to write its input.
  bool prepares_input() const { return normalizes_ || bytes_; }
  void launch(const Operands& operands, const Tensor& y, kernels::NormFromBatch statistics = {}) const;
  void fused_backward(Tensor dy, Gradients& inputs) const;
  // The batch norm whose whole result is x, if this layer completes that result's gradient.
  std::shared_ptr<const Normalization> norm_to_finish(const Gradients& inputs) const;

  kernels::ConvShape shape_;
  kernels::ConvFusion fusion_;
  Device device_;
  DType dtype_;
  // Set for a stem whose input is scaled bytes. It stands for those bytes as they were.
  std::optional<ScaledBytes> bytes_;
  Saved x_;
  Saved weights_;
  std::optional<Saved> bias_;
  uint64_t x_node_;
  // Whether x has channels to normalise, in few enough parts.
  bool normalizes_;
  // A convolution with no batch norm on either side is left to the back end's plain kernel.
  std::atomic<bool> had_statistics_ = false;
};

}  // namespace berth
