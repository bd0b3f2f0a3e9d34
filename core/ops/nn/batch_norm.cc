#include "berth/core/ops/batch_norm.h"

#include "core/op_trace.h"
#include "core/ops/nn/folding.h"
#include "core/ops/nn/fusion.h"
#include "core/ops/nn/fusion_hooks.h"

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

// Runs the gradient's first pass, and gives the gradient before an outer activation. `other` is optional, and as in
// NormResultGradient.
Tensor sum_gradient(const UnfinishedGradient& rest, const Tensor& dy, const Tensor& other, Gradients& inputs) {
  const NormParameterTargets targets(inputs);
  const kernels::NormParameterGradient sums = targets.kernel(rest, dy);
  if (!other.defined()) {
    runtime::launch(dy.device(), sums);
    return dy;
  }
  Tensor out = dy.is_contiguous() ? dy : allocate(dy.device(), dy.shape(), dy.dtype(), MemoryUse::kGradients);
  runtime::launch(dy.device(), kernels::NormResultGradient{sums, matrix(other), rest.norm->outer, matrix(out)});
  return out;
}

// The inputs are x, gamma, beta and the residual. `result` is kept only with an outer activation.
void backward(const NormalizationPtr& norm, const std::optional<Saved>& result, const Tensor& gradient,
              Gradients& inputs) {
  Tensor dy = as_matrix(gradient);
  // The convolution after this may have done the sums.
  const UnfinishedGradient* given = inputs.unfinished();
  const auto rest = given != nullptr ? std::make_shared<const UnfinishedGradient>(*given)
                                     : std::make_shared<const UnfinishedGradient>(norm, norm->activation);
  if (given == nullptr) dy = sum_gradient(*rest, dy, result ? result->get() : inputs.addend(), inputs);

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
  if (dy.is_contiguous()) inputs.make_slice_an_addend(3);
  inputs.give(3, dy);
}

// Whether a convolution could normalise the result's channels itself.
bool can_fuse(const Tensor& values) {
  return values.rank() == 4 && runtime::fuses(values.device(), values.dtype()) && is_in_vectors(values);
}

// Gives `norm` a residual. If that is another batch norm's result, it need not be in memory.
void make_sum(Normalization& norm, const Tensor& residual) {
  norm.is_sum = true;
  const RecomputePtr recipe = recipe_of(residual);
  if (!recipe || recipe->normalized.size() != 1 || recipe->normalized[0].count != cols(residual)) return;
  const Normalization& inner = *recipe->normalized[0].norm;
  // An input whose memory has gone was evicted, and comes back as it was.
  const std::shared_ptr<Storage> input = inner.x_storage.lock();
  if (!input || (input->version() == inner.x_version && !input->is_exposed())) norm.inner = recipe->normalized[0];
}

// Leaves `y` to be written if no later op does that work. The residual is optional.
void defer_result(const std::shared_ptr<Normalization>& norm, const Tensor& y, const Tensor& residual = {}) {
  const auto pending = std::make_shared<PendingBatchNorm>();
  pending->norm = norm;
  if (residual.defined() && !norm->inner) {
    // The write must not hold its own result's storage.
    if (residual.impl().storage == y.impl().storage && residual.strides() == y.strides()) {
      will_use(residual, Need::kAddress);
      pending->beside = residual.impl().offset - y.impl().offset;
    } else {
      pending->residual = internal_view(as_matrix(residual));
    }
  }
  // Holding the inputs keeps them from being evicted, which backward() could not always undo by then.
  const std::array inputs{norm->x.get(), norm->inner ? norm->inner->norm->x.get() : pending->residual};
  const auto write = [pending, inputs](const Tensor& out) {
    const Op op("batch_norm", out.device());
    pending->norm->apply(out, pending->residual_of(out));
  };
  norm->deferred = DeferredWrite::defer(y, inputs, write, pending, pending->beside.has_value());
}

// `y` has been recorded.
void keep_recipe(const Tensor& y, const std::shared_ptr<Normalization>& norm, const Tensor& residual, bool fuses) {
  if (y.requires_grad()) {
    norm->node = y.impl().node->sequence;
    y.impl().node->takes_addend = fuses;
  }
  const RecomputePtr added = residual.defined() ? recipe_of(residual) : nullptr;
  if (residual.defined() && !added) return;
  const auto write = [norm, first = norm->inner ? nullptr : added](const Tensor& out, int64_t first_channel) {
    if (first) first->write(out, first_channel);
    norm->apply(out, first ? out : Tensor(), first_channel);
  };
  Recompute recipe{write, added ? added->depth + 1 : 1, norm->x.sources()};
  if (added) recipe.sources.insert(recipe.sources.end(), added->sources.begin(), added->sources.end());
  if (fuses && !added) recipe.normalized = {{.count = cols(y), .norm = norm}};
  set_recipe(y, std::move(recipe));
}

BackwardFunction backward_of(NormalizationPtr norm, std::optional<Saved> result = {}) {
  return [norm = std::move(norm), result = std::move(result)](const Tensor& dy, Gradients& inputs) {
    backward(norm, result, dy, inputs);
  };
}

// Null unless `x` is a batch norm's own result that has yet to be written. Once it has been, the batch norm's input
// may have been changed or evicted.
std::shared_ptr<const PendingBatchNorm> unwritten_norm(const Tensor& x) {
  if (!x.requires_grad() || !grad_enabled()) return nullptr;
  const auto pending = DeferredWrite::find<PendingBatchNorm>(x).offer;
  const Node& node = *x.impl().node;
  return pending && pending->norm->node == node.sequence && node.backward ? pending : nullptr;
}

// Records `y` as a second batch norm of the inputs of the one that made `x`. If x is used too, their gradients add up.
// `residual` is optional, and is a new input.
void record_again(const Op& op, const Tensor& y, const Tensor& x, const Tensor& residual, BackwardFunction backward) {
  op.record(y, {x, residual}, std::move(backward));
  std::vector<std::shared_ptr<Node>>& inputs = y.impl().node->inputs;
  inputs = x.impl().node->inputs;
  if (residual.defined()) inputs[3] = residual.impl().node;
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
  const bool fuses = records && can_fuse(values);
  norm->x_storage = values.impl().storage;
  norm->x_version = values.impl().storage->version();
  if (fuses && residual.defined()) make_sum(*norm, residual);
  fuses ? defer_result(norm, y, residual) : norm->apply(y, as_matrix(residual));
  if (!records) return y;

  op.record(y, inputs, backward_of(norm));
  keep_recipe(y, norm, residual, fuses);
  return y;
}

bool activate_in_batch_norm(const Op& op, const Tensor& x, Activation activation, const Tensor& y) {
  const auto pending = unwritten_norm(x);
  if (!pending) return false;
  const auto norm = std::make_shared<Normalization>(*pending->norm);
  if (norm->is_sum) {
    // The derivative must follow from the result, which the next layer would keep anyway.
    if (activation != Activation::kRelu && activation != Activation::kRelu6) return false;
    const ReadingScope reading;
    norm->outer = activation;
    norm->apply(y, pending->residual_of(x));
    record_again(op, y, x, {}, backward_of(norm, Saved::memory(y)));
    return true;
  }
  if (norm->activation != Activation::kNone) return false;
  norm->activation = activation;
  defer_result(norm, y);
  record_again(op, y, x, {}, backward_of(norm));
  keep_recipe(y, norm, {}, true);
  return true;
}

bool add_in_batch_norm(const Op& op, const Tensor& a, const Tensor& b, const Tensor& y) {
  if (!a.requires_grad() && !b.requires_grad()) return false;
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  // The later one's convolution can then finish its gradient.
  const bool a_is_later =
      !b.requires_grad() || (a.requires_grad() && a.impl().node->sequence > b.impl().node->sequence);
  for (const bool takes_a : {a_is_later, !a_is_later}) {
    const Tensor& x = takes_a ? a : b;
    const Tensor& residual = takes_a ? b : a;
    const auto pending = unwritten_norm(x);
    // A result that has another use would have its gradient's passes run twice.
    if (!pending || pending->norm->is_sum || x.impl().node->first_consumer != UINT64_MAX) continue;
    const ReadingScope reading;
    const auto norm = std::make_shared<Normalization>(*pending->norm);
    make_sum(*norm, residual);
    defer_result(norm, y, residual);
    record_again(op, y, x, residual, backward_of(norm));
    keep_recipe(y, norm, residual, true);
    return true;
  }
  return false;
}

}  // namespace berth
