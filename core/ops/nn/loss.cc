#include "berth/core/ops/loss.h"

#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/reduction.h"
#include "berth/core/ops/softmax.h"
#include "core/ops/building_blocks.h"
#include "kernels/shared/elementwise/math.h"
#include "kernels/shared/reduction/softmax.h"

namespace berth {
namespace {

Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::kNone) return losses;
  return reduction == Reduction::kMean ? mean(losses) : sum(losses);
}

template <class F>
Tensor pointwise(OpName name, F function, const Tensor& predictions, const Tensor& wanted, Reduction reduction) {
  const Op op(name, predictions);
  const Tensor x = op.floating_input(predictions, "the prediction");
  const Tensor targets = op.input(wanted, "the target");
  op.require(x.shape() == targets.shape(), "the prediction has shape {} and the target {}, expected one shape",
             x.shape(), targets.shape());
  if constexpr (std::is_same_v<F, kernels::BinaryCrossEntropy>) {
    check_range(op, x, 0, 1, "a prediction is outside [0, 1]; for logits, use binary_cross_entropy_with_logits");
    check_range(op, targets, 0, 1, "a target is outside [0, 1]");
  }
  const float scale = reduction == Reduction::kMean ? 1 / static_cast<float>(x.numel()) : 1;
  const Tensor losses = op.output(x.shape(), DType::kFloat32);
  compute(losses, kernels::LossValue<F>{function}, x, targets);
  Tensor y = reduction == Reduction::kNone ? losses : op.output({}, DType::kFloat32);
  if (reduction != Reduction::kNone) sum_to(y, losses, scale);
  if (!Op::records({x, targets})) return y;

  op.record(y, {x, targets},
            [function, scale, x = Saved(x), targets = Saved(targets)](const Tensor& dy, Gradients& inputs) {
              for (const size_t input : {0, 1}) {
                if (!inputs.needed(input)) continue;
                const kernels::LossGradient<F> gradient{function, scale, input == 1};
                compute(inputs.target(input), gradient, dy, x.get(), targets.get());
              }
            });
  return y;
}

Tensor against_probabilities(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  const float smoothing = options.label_smoothing;
  Tensor shares = affine(targets, smoothing - 1, -smoothing / static_cast<float>(cols(logits)), DType::kFloat32);
  if (options.weights.defined()) shares = shares * options.weights.detach();
  return reduced(sum(shares * log_softmax(cast(logits, DType::kFloat32)), -1), options.reduction);
}

Tensor against_classes(const Op& op, const Tensor& logits, const Tensor& classes, const Tensor& weights,
                       const CrossEntropyOptions& options) {
  const Tensor values = as_matrix(logits);
  const int64_t count = rows(logits);
  const Tensor partitions = op.output({count, 2}, DType::kFloat32);
  const auto operands = [partitions, ignored = options.ignore_index, smoothing = options.label_smoothing](
                            const Tensor& x, const Tensor& targets, const Tensor& class_weights) {
    return kernels::CrossEntropyOperands{matrix(x), data<int32_t>(targets), data(class_weights), ignored,
                                         smoothing, data(partitions)};
  };
  // Each row's loss, and what it counts for in the mean.
  const Tensor terms = op.output({2, count}, DType::kFloat32);
  runtime::launch(op.device(),
                  kernels::CrossEntropy{
                      {count, cols(logits), 2}, operands(values, classes, weights), data(terms), data(terms) + count});

  Tensor y = reshaped(terms, classes.shape());
  Tensor divisor;
  if (options.reduction != Reduction::kNone) {
    const Tensor totals = op.output({2, 1}, DType::kFloat32);
    sum_to(totals, terms);
    y = view(totals, {}, {});
    if (options.reduction == Reduction::kMean) {
      divisor = view(totals, {}, {}, 1);
      compute(y, kernels::Arithmetic{kernels::Operator::kDivide}, y, divisor);
    }
  }
  if (!Op::records({logits})) return y;

  op.record(y, {logits},
            [operands, divisor, x = Saved(values), classes = Saved(classes), weights = save_optional(weights)](
                const Tensor& dy, Gradients& inputs) {
              const Tensor saved = x.get();
              const Target dx = inputs.matrix_target(0);
              runtime::launch(dy.device(),
                              kernels::CrossEntropyGradient{{rows(saved), cols(saved), 2},
                                                            operands(saved, classes.get(), restore(weights)),
                                                            data(as_packed(dy)),
                                                            dy.rank() == 0 ? 0 : 1,
                                                            data(divisor),
                                                            matrix(dx.tensor),
                                                            dx.accumulate});
            });
  return y;
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  const Op op({"cross_entropy", "SparseSoftmaxCrossEntropyWithLogits"}, logits);
  const Tensor x = op.floating_input(logits, "the logits");
  const Tensor wanted = op.input(targets, "the target");
  op.require(x.rank() >= 1 && cols(x) >= 1, "the logits have shape {}, expected [..., classes]", x.shape());
  op.require(options.label_smoothing >= 0 && options.label_smoothing <= 1, "the label smoothing is {}, expected 0 to 1",
             options.label_smoothing);
  const Tensor weights = as_packed(optional_parameter(op, options.weights, "the weight of each class", {cols(x)}));
  const Shape samples(std::span(x.shape().begin(), x.rank() - 1));
  op.require(wanted.shape() == (is_floating(wanted.dtype()) ? x.shape() : samples),
             "the targets are {}, expected int32, int64 or uint8 classes of shape {}, or probabilities of shape {}",
             wanted, samples, x.shape());
  if (is_floating(wanted.dtype())) return against_probabilities(x, wanted, options);
  return against_classes(op, x, index_input(op, wanted, "the targets", cols(x), options.ignore_index), weights,
                         options);
}

Tensor mse_loss(const Tensor& x, const Tensor& targets, Reduction reduction) {
  return pointwise({"mse_loss", "MseLoss"}, kernels::SquaredError(), x, targets, reduction);
}

Tensor l1_loss(const Tensor& x, const Tensor& targets, Reduction reduction) {
  return pointwise({"l1_loss", "L1Loss"}, kernels::SmoothL1{0}, x, targets, reduction);
}

Tensor smooth_l1_loss(const Tensor& x, const Tensor& targets, Reduction reduction, float beta) {
  if (!(beta >= 0)) throw InvalidArgument(fmt::format("smooth_l1_loss: beta is {}, expected at least 0", beta));
  return pointwise({"smooth_l1_loss", "SmoothL1Loss"}, kernels::SmoothL1{beta}, x, targets, reduction);
}

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& targets, Reduction reduction) {
  return pointwise({"binary_cross_entropy", "BinaryCrossEntropy"}, kernels::BinaryCrossEntropy(), probabilities,
                   targets, reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& targets, Reduction reduction,
                                        const Tensor& positive_weights) {
  const OpName name{"binary_cross_entropy_with_logits", "SigmoidCrossEntropyWithLogits"};
  if (!positive_weights.defined()) return pointwise(name, kernels::LogitCrossEntropy(), logits, targets, reduction);
  const Tensor plain = pointwise(name, kernels::LogitCrossEntropy(), logits, targets, Reduction::kNone);
  Op(name.function, plain.device())
      .require(broadcast_strides(positive_weights, plain.shape()).has_value(),
               "the positive weights have shape {}, expected one that broadcasts to {}", positive_weights.shape(),
               plain.shape());
  const auto wide = [](const Tensor& x) { return cast(x, DType::kFloat32); };
  return reduced(plain + (wide(positive_weights) - 1) * wide(targets) * softplus(-wide(logits)), reduction);
}

Tensor kl_div(const Tensor& log_probabilities, const Tensor& targets, const KlDivOptions& options) {
  const Reduction reduction = options.reduction == KlDivOptions::kMean   ? Reduction::kMean
                              : options.reduction == KlDivOptions::kNone ? Reduction::kNone
                                                                         : Reduction::kSum;
  const Tensor loss =
      pointwise({"kl_div", "KlDiv"}, kernels::KlDivergence{options.log_target}, log_probabilities, targets, reduction);
  return options.reduction == KlDivOptions::kBatchMean && targets.rank() > 0 ? loss / targets.size(0) : loss;
}

}  // namespace berth
