#include "core/ops/nn/fused_conv.h"

#include <array>
#include <utility>

#include "core/ops/nn/plain_conv.h"
#include "kernels/tuning.h"

namespace berth {
namespace {

constexpr int kMaxParts = kernels::ConvInput::kMaxParts;

Tensor in_vectors(const Tensor& x) { return is_in_vectors(x) ? x : clone(x); }

// The same for an operand that is packed, or undefined.
Tensor packed_in_vectors(const Tensor& x) {
  return !x.defined() || (x.is_contiguous() && is_in_vectors(reshaped(x, {x.numel()}))) ? x : clone(x);
}

// If `x` has yet to be written from an image's bytes, this gives a copy of those. The copy is itself written only if
// the bytes are about to change, and takes half the memory of `x`.
std::optional<ScaledBytes> keep_bytes_of(const Tensor& x) {
  const auto pending = DeferredWrite::find<ScaledBytes>(x).offer;
  if (!pending) return std::nullopt;
  const Tensor& bytes = pending->bytes;
  const Tensor kept = allocate_like(bytes);
  const auto write = [bytes](const Tensor& out) {
    const Op op("conv2d", out.device());
    copy(out, bytes);
  };
  DeferredWrite::defer(kept, {&bytes, 1}, write, pending);
  return ScaledBytes(kept, pending->scaling);
}

// Where the values of what keep_bytes_of() gave are now.
Tensor current_bytes(const ScaledBytes& kept) {
  const auto pending = DeferredWrite::find<ScaledBytes>(kept.bytes).offer;
  return pending ? pending->bytes : kept.bytes;
}

Saved save_input(const Tensor& x, const std::optional<ScaledBytes>& bytes) {
  if (!bytes) return Saved(x);
  const Tensor stand_in = internal_view(x);
  set_recipe(stand_in, {[kept = *bytes](const Tensor& out, int64_t first_channel) {
               compute(out, kept.scaling, narrow(current_bytes(kept), -1, first_channel, cols(out)));
             }});
  return Saved(stand_in);
}

// Calls visit(first channel, count, range) for each of a tensor's normalised ranges, and with null for the gaps.
template <class Visit>
void for_parts(const Recompute& recipe, int64_t channels, const Visit& visit) {
  int64_t done = 0;
  for (const NormalizedChannels& range : recipe.normalized) {
    if (range.begin > done) visit(done, range.begin - done, nullptr);
    visit(range.begin, range.count, &range);
    done = range.begin + range.count;
  }
  if (done < channels) visit(done, channels - done, nullptr);
}

bool can_normalize(const RecomputePtr& recipe, int64_t channels) {
  if (!recipe || recipe->normalized.empty()) return false;
  int parts = 0;
  bool is_aligned = true;
  for_parts(*recipe, channels, [&](int64_t /*begin*/, int64_t count, const NormalizedChannels* range) {
    ++parts;
    is_aligned &= (count | (range != nullptr ? range->first : 0)) % kernels::kFusedChannels == 0;
  });
  return is_aligned && parts <= kMaxParts;
}

}  // namespace

// The parts of a kernels::ConvInput, with their memory. Whether a part is normalised here or was by NormApply changes
// no bit of the result.
class FusedConv::Input {
 public:
  // In the forward pass, which takes from `x` all that has been written to it.
  Input(const FusedConv& layer, const Tensor& x) {
    if (!layer.normalizes_) {
      layer.bytes_ ? add(*layer.bytes_) : add_whole(layer, x);
      return;
    }
    for_parts(*layer.x_.recipe(), cols(x), [&](int64_t begin, int64_t count, const NormalizedChannels* range) {
      const auto deferred = range != nullptr ? range->norm->deferred.lock() : nullptr;
      deferred && deferred->is_pending() ? add(*range) : add(in_vectors(narrow(x, -1, begin, count)));
    });
  }

  // From what the layer has saved.
  explicit Input(const FusedConv& layer) {
    if (!layer.normalizes_) {
      layer.bytes_ ? add(*layer.bytes_) : add_whole(layer, layer.x_.get());
      return;
    }
    const Recompute& recipe = *layer.x_.recipe();
    const std::vector<Tensor> held = recipe.restore_sources();
    const kernels::ConvShape& shape = layer.shape_;
    for_parts(recipe, shape.in_channels, [&](int64_t begin, int64_t count, const NormalizedChannels* range) {
      if (range != nullptr) return add(*range);
      const Tensor values = allocate(layer.device_, {shape.batch, shape.y.in, shape.x.in, count}, layer.dtype_);
      recipe.write(values, begin);
      add(values);
    });
  }

  const std::array<Tensor, kMaxParts>& values() const { return values_; }

  kernels::ConvInput parts() const {
    kernels::ConvInput input{count_, {}, scaling_.scale, scaling_.shift};
    for (int i = 0; i < count_; ++i) {
      input.parts[i] = {static_cast<int>(cols(values_[i])), matrix(values_[i]), coefficients_[i], activations_[i]};
    }
    return input;
  }

 private:
  void add(Tensor values) { values_[count_++] = std::move(values); }
  void add_whole(const FusedConv& layer, const Tensor& x) { add(layer.fusion_.is_stem ? as_packed(x) : in_vectors(x)); }
  void add(const ScaledBytes& kept) {
    scaling_ = kept.scaling;
    add(current_bytes(kept));
  }
  void add(const NormalizedChannels& range) {
    coefficients_[count_] = range.norm->coefficients(range.first);
    activations_[count_] = range.norm->activation;
    add(narrow(range.norm->x.get(), -1, range.first, range.count));
  }

  int count_ = 0;
  std::array<Tensor, kMaxParts> values_;
  // The layer's recipe keeps their memory.
  std::array<kernels::NormCoefficients, kMaxParts> coefficients_{};
  std::array<Activation, kMaxParts> activations_{};
  kernels::Affine scaling_;
};

struct FusedConv::Operands {
  Input x;
  Tensor weights;
  Tensor bias;

  Operands(Input input, const Tensor& float_weights, const Tensor& shift, DType dtype)
      : x(std::move(input)),
        weights(packed_in_vectors(rounded(float_weights, dtype))),
        bias(packed_in_vectors(shift)) {}
};

std::shared_ptr<FusedConv> FusedConv::make(const kernels::ConvShape& shape, const kernels::ConvFusion& fusion,
                                           const Tensor& x, const Tensor& weights, const Tensor& bias) {
  if (!fusion.forward && fusion.weight_parts == 0) return nullptr;
  return std::make_shared<FusedConv>(shape, fusion, x, weights, bias);
}

FusedConv::FusedConv(const kernels::ConvShape& shape, const kernels::ConvFusion& fusion, const Tensor& x,
                     const Tensor& weights, const Tensor& bias)
    : shape_(shape),
      fusion_(fusion),
      device_(x.device()),
      dtype_(x.dtype()),
      bytes_(fusion.is_stem && fusion.forward ? keep_bytes_of(x) : std::nullopt),
      x_(save_input(x, bytes_)),
      weights_(weights),
      bias_(save_optional(bias)),
      x_node_(x.impl().node ? x.impl().node->sequence : 0),
      normalizes_(can_normalize(x_.recipe(), cols(x))) {
  // A stem's kernel makes no gradient of x, and the others always do.
  if (x.requires_grad() == fusion.is_stem || !weights.requires_grad()) fusion_.weight_parts = 0;
}

Tensor FusedConv::forward(const Tensor& x, const Tensor& weights, const Tensor& bias, Origin& origin) {
  // The bias's gradient needs the finished one in memory.
  origin.takes_unfinished_gradient = fusion_.weight_parts > 0 && !(bias.defined() && bias.requires_grad());
  if (!fusion_.forward) return convolve(shape_, fusion_.packs_slices ? packed_if_unwritten(x) : x, weights, bias);

  // Layers whose weights share a buffer write their results in turn, and so do not all hold their inputs.
  will_use(weights, Need::kAddress);
  const auto operands = std::make_shared<const Operands>(Input(*this, x), weights, bias, dtype_);
  Tensor y = allocate(device_, conv_output_shape(shape_), dtype_);
  // An optimizer writes the rounded weights along with the float32 ones.
  std::array<Tensor, kMaxParts + 3> inputs{weights, operands->weights, operands->bias};
  std::ranges::copy(operands->x.values(), inputs.begin() + 3);

  const auto write = [self = shared_from_this(), operands](const Tensor& out) {
    const Op op("conv2d", out.device());
    if (self->prepares_input()) return self->launch(*operands, out);
    const kernels::TrainingScope training;
    convolve_into(out, self->shape_, operands->x.values()[0], operands->weights, operands->bias);
  };
  origin.run_with_statistics =
      [self = shared_from_this(), unowned = std::weak_ptr(operands),
       unwritten = std::weak_ptr(DeferredWrite::defer(y, inputs, write))](const kernels::NormFromBatch& statistics) {
        const auto deferred = unwritten.lock();
        return deferred && deferred->replace([&](const Tensor& out) {
          self->launch(*unowned.lock(), out, statistics);
          self->had_statistics_ = true;
        });
      };
  return y;
}

void FusedConv::launch(const Operands& operands, const Tensor& y, kernels::NormFromBatch statistics) const {
  statistics.x = matrix(y);
  runtime::launch(device_, kernels::FusedConvForward{shape_, operands.x.parts(), buffer(operands.weights),
                                                     data(operands.bias), statistics.x, statistics});
}

Tensor FusedConv::recompute() const {
  if (!had_statistics_ && !(fusion_.forward && prepares_input())) {
    return convolve(shape_, x_.get(), weights_.get(), restore(bias_));
  }
  const Operands operands(Input(*this), weights_.get(), restore(bias_), dtype_);
  Tensor y = allocate(device_, conv_output_shape(shape_), dtype_);
  launch(operands, y);
  return y;
}

void FusedConv::backward(const Tensor& gradient, Gradients& inputs) const {
  if (fusion_.weight_parts == 0 || (!prepares_input() && inputs.unfinished() == nullptr)) {
    return conv_gradients(shape_, x_, weights_, gradient, inputs, fusion_.packs_slices);
  }
  const Tensor dy = in_vectors(gradient);
  if (inputs.needed(2)) sum_rows(inputs.packed_target(2), dy);
  fused_backward(dy, inputs);
}

std::shared_ptr<const Normalization> FusedConv::norm_to_finish(const Gradients& inputs) const {
  if (!normalizes_) return nullptr;
  // Only a batch norm's own result has its node.
  const std::shared_ptr<const Normalization>& norm = x_.recipe()->normalized[0].norm;
  return norm->node == x_node_ && inputs.completes(0) && inputs.behind(0) ? norm : nullptr;
}

void FusedConv::fused_backward(Tensor dy, Gradients& inputs) const {
  const Operands operands(Input(*this), weights_.get(), {}, dtype_);
  const Target target = inputs.matrix_target(0);
  const bool is_in_place = fusion_.is_stem || is_in_vectors(target.tensor);
  const Target dx = is_in_place ? target : allocate(device_, target.tensor.shape(), dtype_, MemoryUse::kGradients);
  const UnfinishedGradient* output = inputs.unfinished();
  // If x is also the batch norm's residual, then dy has become x's gradient, and the kernel must not read what it
  // writes.
  if (output != nullptr && !fusion_.is_stem && overlap(dx.tensor, dy)) {
    const Tensor finished = allocate(device_, dy.shape(), dtype_, MemoryUse::kGradients);
    std::exchange(output, nullptr)->finish(finished, dy);
    dy = finished;
  }
  const Tensor parts =
      allocate(device_, {fusion_.weight_parts, operands.weights.numel()}, DType::kFloat32, MemoryUse::kScratch);

  kernels::FusedConvBackward kernel{
      .shape = shape_,
      .x = operands.x.parts(),
      .weights = buffer(operands.weights),
      .output = output != nullptr ? output->operands(dy) : kernels::NormGradientOperands{.dy = matrix(dy)},
      .dx = matrix(dx.tensor),
      .accumulate_dx = dx.accumulate,
      .weight_parts = data(parts),
      .part_count = fusion_.weight_parts};
  std::shared_ptr<const UnfinishedGradient> rest;
  std::optional<NormParameterTargets> parameters;
  if (auto norm = is_in_place ? norm_to_finish(inputs) : nullptr) {
    rest = std::make_shared<const UnfinishedGradient>(std::move(norm), Activation::kNone);
    kernel.input_norm = parameters.emplace(inputs.behind(0).value()).kernel(*rest, dx.tensor);
  }
  runtime::launch(device_, kernel);
  if (rest) inputs.leave_unfinished(0, rest);
  if (!is_in_place) copy(target, dx.tensor);
  inputs.give_parts(1, parts);
}

}  // namespace berth
