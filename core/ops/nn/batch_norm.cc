#include "berth/core/ops/batch_norm.h"

#include "core/op_trace.h"
#include "core/ops/nn/folding.h"
#include "core/ops/nn/fusion.h"
#include "core/ops/nn/norm_activation.h"

namespace berth {
namespace {

// A running statistic or its backup, as packed memory on the op's device. That is a copy if the tensor is elsewhere.
class Statistic {
 public:
  Statistic() = default;
  Statistic(const Op& op, const Tensor& home, std::string_view role, const Shape& channels)
      : home_(home), local_(as_packed(op.input(home, role, DType::kFloat32, channels))) {}

  float* values() const { return data(local_); }
  // To be called once a kernel has written the values.
  void write_back() const {
    if (!home_.defined()) return;
    &local_.impl() == &home_.impl() ? note_write(home_) : home_.detach().copy_from(local_.detach());
  }

 private:
  Tensor home_;
  Tensor local_;
};

using NormalizationPtr = std::shared_ptr<const Normalization>;

// The inputs are x, gamma, beta and the residual.
void backward(const NormalizationPtr& norm, const Tensor& gradient, Gradients& inputs) {
  const Tensor dy = as_matrix(gradient);
  // The convolution after this may have done the sums.
  const UnfinishedGradient* given = inputs.unfinished();
  const auto rest = given != nullptr ? std::make_shared<const UnfinishedGradient>(*given)
                                     : std::make_shared<const UnfinishedGradient>(norm, norm->activation);
  if (given == nullptr) runtime::launch(dy.device(), NormParameterTargets(inputs).kernel(*rest, dy));

  if (inputs.needed(0) && norm->follows_fused_conv && inputs.runs_next(0) && is_in_vectors(dy)) {
    // The convolution has read `dy` before any other node can add to the residual's gradient there.
    inputs.give(0, dy);
    inputs.leave_unfinished(0, rest);
  } else if (inputs.needed(0)) {
    // A slice is left alone, as it would keep its whole buffer alive and make the convolution's operand strided.
    const bool in_place = !inputs.needed(3) && !inputs.started(0) && dy.is_contiguous();
    rest->finish(in_place ? dy : inputs.matrix_target(0), dy);
    if (in_place) inputs.give(0, dy);
  }
  inputs.give(3, dy);
}

// Whether a convolution could normalise the result's channels itself.
bool can_fuse(const Tensor& values) {
  return values.rank() == 4 && runtime::fuses(values.device(), values.dtype()) && is_in_vectors(values);
}

// Leaves `y` to be written if something other than a fused convolution needs it.
void defer_result(const std::shared_ptr<Normalization>& norm, const Tensor& y) {
  // Holding the input keeps it from being evicted, which backward() could not always undo by then.
  const Tensor input = norm->x.get();
  norm->deferred = DeferredWrite::defer(y, {&input, 1}, [norm, input](const Tensor& out) {
    const Op op("batch_norm", out.device());
    norm->apply(out, {});
  });
}

// `y` has been recorded.
void keep_recipe(const Tensor& y, const std::shared_ptr<Normalization>& norm, const Tensor& residual, bool fuses) {
  if (y.requires_grad()) norm->node = y.impl().node->sequence;
  const RecomputePtr added = residual.defined() ? recipe_of(residual) : nullptr;
  if (residual.defined() && !added) return;
  const auto write = [norm, added](const Tensor& out, int64_t first_channel) {
    if (added) added->write(out, first_channel);
    norm->apply(out, added ? out : Tensor(), first_channel);
  };
  Recompute recipe{write, added ? added->depth + 1 : 1, norm->x.sources()};
  if (added) recipe.sources.insert(recipe.sources.end(), added->sources.begin(), added->sources.end());
  if (fuses) recipe.normalized = {{.count = cols(y), .norm = norm}};
  set_recipe(y, std::move(recipe));
}

BackwardFunction backward_of(NormalizationPtr norm) {
  return [norm = std::move(norm)](const Tensor& dy, Gradients& inputs) { backward(norm, dy, inputs); };
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& gamma, const Tensor& beta, const ChannelStatistics& running,
                  const BatchNormOptions& options) {
  if (!options.training)
    BERTH_TRACE_OP("batch_norm", batch_norm(x, gamma, beta, running, options), x, gamma, beta, running.mean,
                   running.variance, options.residual, options.epsilon, options.activation);
  const Op op({"batch_norm", "FusedBatchNormV3"}, x);
  // Looking at gamma must not run the convolution before this, whose weights may lie in the same buffer.
  const ReadingScope reading;
  const Tensor input = promoted_with(op.floating_input(x, "x"), options.residual);
  op.require(x.rank() >= 2, "x has shape {}, expected [N, ..., C]", x.shape());
  op.require(options.epsilon >= 0 && options.momentum >= 0 && options.momentum <= 1,
             "got epsilon {} and momentum {}, expected at least 0 and 0 to 1", options.epsilon, options.momentum);
  const Shape channels{cols(x)};
  const Tensor scale = op.input(gamma, "gamma", DType::kFloat32, channels);
  const Tensor shift = op.input(beta, "beta", DType::kFloat32, channels);
  const Statistic mean(op, running.mean, "the running mean", channels);
  const Statistic variance(op, running.variance, "the running variance", channels);
  const Tensor residual = options.residual.defined()
                              ? op.input(promoted_with(options.residual, x), "the residual", input.dtype(), x.shape())
                              : Tensor();
  Statistic mean_backup;
  Statistic variance_backup;
  if (options.training && (options.backup.mean.defined() || options.backup.variance.defined())) {
    mean_backup = {op, options.backup.mean, "the mean's backup", channels};
    variance_backup = {op, options.backup.variance, "the variance's backup", channels};
  }
  Tensor y = op.output(x.shape(), input.dtype(), options.into, {input, residual});
  const std::initializer_list<Tensor> inputs{input, scale, shift, residual};

  if (x.numel() == 0) {
    if (Op::records(inputs)) op.record(y, inputs, zero_gradients(inputs.size()));
    return y;
  }

  const bool may_fold = !options.training && !Op::records(inputs);
  if (may_fold && fold_into_convolution(input, scale, shift, running, options, residual, y)) return y;

  const Tensor values = as_matrix(input);
  const Tensor packed[] = {as_packed(scale), as_packed(shift)};
  const std::shared_ptr<Origin> origin = values.impl().origin.lock();
  const auto norm = std::make_shared<Normalization>(
      Normalization{Saved::memory(values), op.output({4, cols(x)}, DType::kFloat32), options.activation,
                    options.training, origin && origin->takes_unfinished_gradient});
  const kernels::NormParameters parameters{data(packed[0]),   data(packed[1]), mean.values(),
                                           variance.values(), options.epsilon, norm->coefficients()};
  if (options.training) {
    kernels::NormFromBatch statistics{{rows(x), cols(x)},      {}, parameters, options.momentum, mean_backup.values(),
                                      variance_backup.values()};
    if (!origin || !origin->run_with_statistics || !origin->run_with_statistics(statistics)) {
      statistics.x = matrix(values);
      runtime::launch(op.device(), statistics);
    }
    for (const Statistic& moved : {mean_backup, variance_backup, mean, variance}) moved.write_back();
  } else {
    runtime::launch(op.device(), kernels::NormFromRunning{{cols(x)}, parameters});
  }
  const bool records = Op::records(inputs);
  const bool fuses = records && !residual.defined() && can_fuse(values);
  fuses ? defer_result(norm, y) : norm->apply(y, as_matrix(residual));
  if (!records) return y;

  op.record(y, inputs, backward_of(norm));
  keep_recipe(y, norm, residual, fuses);
  return y;
}

bool activate_in_batch_norm(const Op& op, const Tensor& x, Activation activation, const Tensor& y) {
  const RecomputePtr recipe = x.requires_grad() && grad_enabled() ? recipe_of(x) : nullptr;
  if (!recipe || recipe->normalized.empty()) return false;
  const Normalization& plain = *recipe->normalized[0].norm;
  const Node& node = *x.impl().node;
  // Once x has been written, the batch norm's input may have been changed or evicted.
  const auto deferred = plain.deferred.lock();
  if (plain.node != node.sequence || plain.activation != Activation::kNone || !deferred || !deferred->is_pending() ||
      !node.backward) {
    return false;
  }

  // This is a second batch norm of the same inputs. If x is used too, their gradients add up.
  const auto norm = std::make_shared<Normalization>(plain);
  norm->activation = activation;
  defer_result(norm, y);
  op.record(y, {x}, backward_of(norm));
  Node& own = *y.impl().node;
  own.inputs = node.inputs;
  keep_recipe(y, norm, {}, true);
  return true;
}

}  // namespace berth
