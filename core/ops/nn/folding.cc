#include "core/ops/nn/folding.h"

#include <array>
#include <map>
#include <utility>

#include "core/ops/nn/fusion.h"
#include "core/ops/nn/plain_conv.h"

namespace berth {
namespace {

// A convolution, and the batch norm that follows it if `gamma` is defined.
struct LayerParameters {
  Tensor weights;
  Tensor bias;
  Tensor gamma;
  Tensor beta;
  ChannelStatistics running;
  float epsilon = 0;

  std::array<const Tensor*, 6> tensors() const {
    return {&weights, &bias, &gamma, &beta, &running.mean, &running.variance};
  }

  // Whether they lie on the device, and every change to them is counted in their storage's version.
  bool can_be_kept(const Device& device) const {
    return std::ranges::all_of(tensors(), [&](const Tensor* x) {
      return !x->defined() || (x->device() == device && x->is_contiguous() && !x->impl().storage->is_exposed());
    });
  }
};

// All that a layer's folded weights depend on, but for the parameters' values.
struct LayerKey {
  LayerKey(const LayerParameters& layer, const kernels::ConvShape& shape, DType dtype, int64_t packed_floats)
      : sizes{shape.in_channels, shape.out_channels, shape.groups, shape.y.kernel, shape.x.kernel, packed_floats},
        dtype(dtype),
        epsilon(layer.epsilon) {
    std::ranges::transform(layer.tensors(), places.begin(), [](const Tensor* x) {
      return x->defined() ? std::pair(reinterpret_cast<uintptr_t>(x->impl().storage.get()), x->impl().offset)
                          : std::pair<uintptr_t, int64_t>();
    });
  }

  auto operator<=>(const LayerKey&) const = default;

  std::array<std::pair<uintptr_t, int64_t>, 6> places;
  std::array<int64_t, 6> sizes;
  DType dtype;
  float epsilon;
};

struct FoldedLayer {
  Tensor weights;  // As the back end packed them, or in the images' dtype if it packs none.
  Tensor table;    // NormCoefficients that only add the bias.
  std::vector<std::pair<std::weak_ptr<Storage>, uint64_t>> versions;

  bool is_current() const {
    return std::ranges::all_of(versions, [](const auto& source) {
      const std::shared_ptr<Storage> storage = source.first.lock();
      return storage && storage->version() == source.second;
    });
  }
  bool is_orphan() const {
    return std::ranges::any_of(versions, [](const auto& source) { return source.first.expired(); });
  }
};

FoldedLayer fold(const LayerParameters& layer, DType dtype) {
  const Device& device = layer.weights.device();
  const int64_t channels = layer.weights.size(0);
  FoldedLayer folded{allocate(device, layer.weights.shape(), dtype, MemoryUse::kOther),
                     allocate(device, {4, channels}, DType::kFloat32, MemoryUse::kOther)};
  for (const Tensor* x : layer.tensors()) {
    if (x->defined()) folded.versions.emplace_back(x->impl().storage, x->impl().storage->version());
  }
  const Tensor bias = narrow(folded.table, 0, 3, 1);
  clear(folded.table);
  fill(narrow(folded.table, 0, 1, 2), 1);
  if (!layer.gamma.defined()) {
    copy(folded.weights, layer.weights);
    if (layer.bias.defined()) copy(bias, layer.bias);
    return folded;
  }

  const Tensor table = allocate(device, {4, channels}, DType::kFloat32);
  const kernels::NormCoefficients norm = norm_coefficients(table);
  runtime::launch(device, kernels::NormFromRunning{{channels},
                                                   {data(layer.gamma), data(layer.beta), data(layer.running.mean),
                                                    data(layer.running.variance), layer.epsilon, norm}});
  compute(folded.weights, kernels::Arithmetic{kernels::Operator::kMultiply}, layer.weights,
          reshaped(narrow(table, 0, 2, 1), {channels, 1, 1, 1}));
  // The new bias is the batch norm of the old one, or of the table's row of zeros.
  const Tensor old_bias = layer.bias.defined() ? layer.bias : narrow(folded.table, 0, 0, 1);
  runtime::launch(device,
                  kernels::NormApply{{1, channels}, matrix(old_bias), norm, Activation::kNone, {}, matrix(bias)});
  return folded;
}

}  // namespace

class FoldedWeights::Cache {
 public:
  // y = activation(the layer's result for x) + residual
  void run(const LayerParameters& layer, const kernels::ConvShape& shape, const Tensor& x, Activation activation,
           const Tensor& residual, const Tensor& y) {
    // Only new memory and `y` change. No deferred write may run while the mutex is held, as it would come back here.
    const ReadingScope reading;
    for (const Tensor* each : layer.tensors()) {
      if (each->defined()) will_use(*each, Need::kAddress);
    }
    const Device& device = x.device();
    kernels::InferenceConv kernel{
        {shape, matrix(x), {nullptr, x.dtype()}, nullptr, matrix(y)}, activation, matrix(residual)};
    const int64_t packed_floats = runtime::packed_weight_floats(device, kernel);
    const LayerKey key(layer, shape, x.dtype(), packed_floats);

    std::unique_lock lock(mutex_);
    const auto found = layers_.find(key);
    kernel.is_packed = found != layers_.end() && found->second->is_current();
    std::shared_ptr<FoldedLayer> folded;
    if (kernel.is_packed) {
      folded = found->second;
      lock.unlock();
    } else {
      std::erase_if(layers_, [&](const auto& entry) { return entry.first == key || entry.second->is_orphan(); });
      folded = std::make_shared<FoldedLayer>(fold(layer, x.dtype()));
    }

    const kernels::NormCoefficients bias = norm_coefficients(folded->table);
    if (packed_floats > 0) {
      Tensor unpacked;
      if (!kernel.is_packed) {
        unpacked =
            std::exchange(folded->weights, allocate(device, {packed_floats}, DType::kFloat32, MemoryUse::kOther));
        kernel.conv.weights = buffer(unpacked);
      }
      kernel.conv.bias = bias.beta;
      kernel.packed = data(folded->weights);
      runtime::launch(device, kernel);
    } else {
      const Tensor plain = convolve(shape, x, folded->weights, {});
      runtime::launch(device, kernels::NormApply{
                                  {rows(y), cols(y)}, matrix(plain), bias, activation, kernel.residual, kernel.conv.y});
    }
    if (!kernel.is_packed) layers_.emplace(key, std::move(folded));
  }

 private:
  std::mutex mutex_;
  std::map<LayerKey, std::shared_ptr<FoldedLayer>> layers_;
};

namespace {

// The operands of a convolution whose write is deferred. That write owns them.
struct PendingConv {
  std::shared_ptr<FoldedWeights::Cache> cache;
  kernels::ConvShape shape;
  Tensor x;
  LayerParameters layer;
  const Storage* result;
  std::weak_ptr<DeferredWrite> write;
};

thread_local std::shared_ptr<FoldedWeights::Cache> current_cache;
thread_local std::vector<std::weak_ptr<PendingConv>> pending_convs;

}  // namespace

FoldedWeights::FoldedWeights() : cache_(std::make_shared<Cache>()) {}

FoldedWeights::Scope::Scope(const FoldedWeights& weights) : outer_(std::exchange(current_cache, weights.cache_)) {}

FoldedWeights::Scope::~Scope() {
  current_cache = std::move(outer_);
  if (!current_cache) pending_convs.clear();
}

Tensor convolve_later(const kernels::ConvShape& shape, const Tensor& x, const Tensor& weights, const Tensor& bias) {
  if (!current_cache) return {};
  const LayerParameters layer{weights, bias};
  if (x.numel() == 0 || shape.out_channels == 0 || !layer.can_be_kept(x.device())) return {};

  Tensor y = allocate(x.device(), conv_output_shape(shape), x.dtype());
  const auto conv =
      std::make_shared<PendingConv>(PendingConv{current_cache, shape, as_matrix(x), layer, y.impl().storage.get()});
  conv->write = DeferredWrite::defer(y, std::array{conv->x, weights, bias}, [conv](const Tensor& out) {
    const Op op("conv2d", out.device());
    conv->cache->run(conv->layer, conv->shape, conv->x, Activation::kNone, {}, out);
  });
  std::erase_if(pending_convs, [](const std::weak_ptr<PendingConv>& each) { return each.expired(); });
  pending_convs.push_back(conv);
  return y;
}

bool fold_into_convolution(const Tensor& x, const Tensor& gamma, const Tensor& beta, const ChannelStatistics& running,
                           const BatchNormOptions& options, const Tensor& residual, const Tensor& y) {
  if (!current_cache) return false;
  std::shared_ptr<PendingConv> conv;
  for (const std::weak_ptr<PendingConv>& each : pending_convs) {
    if (auto held = each.lock(); held && held->result == x.impl().storage.get()) conv = std::move(held);
  }
  const std::shared_ptr<DeferredWrite> write = conv ? conv->write.lock() : nullptr;
  if (!write || !write->is_pending() || x.shape() != conv_output_shape(conv->shape) || !x.is_contiguous()) return false;
  const LayerParameters layer{conv->layer.weights, conv->layer.bias, gamma, beta, running, options.epsilon};
  if (!layer.can_be_kept(x.device())) return false;
  conv->cache->run(layer, conv->shape, conv->x, options.activation, as_matrix(residual), y);
  return true;
}

}  // namespace berth
