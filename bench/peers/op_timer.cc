// Berth's half of compare_ops.py. For each line of its input it prints the seconds that one call takes and the peak of
// reserved bytes, or "failed".
//
// A line is NAME SECONDS BACKWARD INPUT..., where an input is KIND,SIZE,SIZE... The kind is one of those below, or else
// the bound of int32 indices.
#include <chrono>
#include <iostream>
#include <numeric>
#include <sstream>

#include "bench/peers/models.h"
#include "examples/transformer.h"
#include "examples/unet.h"

namespace berth {
namespace {

constexpr int kMask = 0;
constexpr int kLeaf = -1;    // Values in the run's dtype that need a gradient.
constexpr int kFixed = -2;   // The same without a gradient.
constexpr int kWeight = -3;  // Float32 values that need a gradient. Lower kinds are the same without one.

using Inputs = std::vector<Tensor>;
using Function = std::function<Tensor(const Inputs&)>;

Tensor sized_like(const Tensor& x, int64_t numerator, Interpolation interpolation) {
  return resize(x, {static_cast<int>(x.size(1) * numerator / 2), static_cast<int>(x.size(2) * numerator / 2)},
                interpolation);
}

Function op(const std::string& name) {
  static const Tensor random_state = make_random_state(0);
#define OP(...) [](const Inputs& x) { return __VA_ARGS__; }
  static const std::map<std::string, Tensor (*)(const Inputs&)> ops = {
      {"sin", OP(sin(x[0]))},
      {"atan", OP(atan(x[0]))},
      {"atan2", OP(atan2(x[0], x[1]))},
      {"erf", OP(erf(x[0]))},
      {"floor", OP(floor(x[0]))},
      {"round", OP(round(x[0]))},
      {"sign", OP(sign(x[0]))},
      {"log1p", OP(log1p(x[0]))},
      {"rsqrt", OP(rsqrt(x[0]))},
      {"isnan", OP(isnan(x[0]))},
      {"kl_div", OP(kl_div(x[0], x[1], {.reduction = KlDivOptions::kBatchMean}))},
      {"sort", OP(sort(x[0]).values)},
      {"topk", OP(topk(x[0], 5).values)},
      {"cumsum", OP(cumsum(x[0], -1))},
      {"cumsum_first_axis", OP(cumsum(x[0], 0))},
      {"cumprod", OP(cumprod(x[0], -1))},
      {"prod", OP(prod(x[0], -1))},
      {"logsumexp", OP(logsumexp(x[0], -1))},
      {"scatter", OP(scatter(x[0], -1, x[2], x[1]))},
      {"scatter_add", OP(scatter_add(x[0], -1, x[2], x[1]))},
      {"index_add", OP(index_add(x[0], 0, x[2], x[1]))},
      {"index_put", OP(index_put(x[0], {x[2]}, x[1]))},
      {"index_by_tensor", OP(x[0][x[1]])},
      {"index_by_mask", OP(x[0][x[1]])},
      {"masked_fill", OP(masked_fill(x[0], x[1], -1))},
      {"one_hot", OP(one_hot(x[0], x[1].size(0), DType::kInt64))},
      {"clone", OP(x[0].clone())},
      {"add_in_place", OP(x[0] += x[1])},
      {"flip", OP(flip(x[0], -1))},
      {"roll", OP(roll(x[0], 3, -1))},
      {"tril", OP(tril(x[0]))},
      {"pad_reflect", OP(pad(x[0], {1, 2}, 1, 1, PadMode::kReflect))},
      {"pixel_shuffle", OP(pixel_shuffle(x[0], 2))},
      {"grid_sample", OP(grid_sample(x[0], x[1]))},
      {"einsum", OP(einsum("bik,bjk->bij", x))},
      {"linspace", OP(linspace(0, 1, x[0].numel()))},
      {"rand", OP(rand(x[0].shape(), random_state))},
      {"randn", OP(randn(x[0].shape(), random_state))},
      {"randint", OP(randint(0, 1000, x[0].shape(), random_state, DType::kInt64))},
      {"multinomial", OP(multinomial(x[0], 1, random_state))},
      {"add", OP(x[0] + x[1])},
      {"multiply", OP(x[0] * x[1])},
      {"add_row", OP(x[0] + x[1])},
      {"divide_by_column", OP(x[0] / x[1])},
      {"less", OP(x[0] < x[1])},
      {"where", OP(where(x[0], x[1], x[2]))},
      {"relu", OP(relu(x[0]))},
      {"silu", OP(silu(x[0]))},
      {"gelu", OP(gelu(x[0]))},
      {"tanh", OP(tanh(x[0]))},
      {"exp", OP(exp(x[0]))},
      {"log", OP(log(x[0]))},
      {"sqrt", OP(sqrt(x[0]))},
      {"sum", OP(sum(x[0]))},
      {"sum_first_axis", OP(sum(x[0], 0))},
      {"mean_last_axis", OP(mean(x[0], -1))},
      {"max_last_axis", OP(max(x[0], -1))},
      {"argmax", OP(argmax(x[0], -1))},
      {"var", OP(var(x[0], -1))},
      {"matmul", OP(matmul(x[0], x[1]))},
      {"matmul_batched", OP(matmul(x[0], x[1]))},
      {"matmul_by_vector", OP(matmul(x[0], x[1]))},
      {"linear", OP(linear(x[0], x[1], x[2]))},
      {"transpose", OP(contiguous(transpose(x[0], -1, -2)))},
      {"slice", OP(contiguous(slice(x[0], -1, 1, x[0].size(-1) / 2 + 1)))},
      {"concat", OP(concat(x, -1))},
      {"gather", OP(gather(x[0], -1, x[1]))},
      {"embedding", OP(embedding(x[1], x[0]))},
      {"conv2d", OP(conv2d(x[0], x[1], x[2], {.padding = 1}))},
      {"conv_transpose2d", OP(conv_transpose2d(x[0], x[1], x[2], {.stride = 2, .padding = 1}))},
      {"max_pool2d", OP(max_pool2d(x[0], {.size = 3, .stride = 2, .padding = 1}))},
      {"avg_pool2d", OP(avg_pool2d(x[0]))},
      {"global_avg_pool", OP(adaptive_avg_pool2d(x[0], 1))},
      {"resize_nearest", OP(sized_like(x[0], 4, Interpolation::kNearest))},
      {"resize_bilinear", OP(sized_like(x[0], 3, Interpolation::kBilinear))},
      {"batch_norm", OP(batch_norm(x[0], x[1], x[2], {x[3], x[4]}))},
      {"layer_norm", OP(layer_norm(x[0], x[1], x[2]))},
      {"group_norm", OP(group_norm(x[0], 2, x[1], x[2]))},
      {"softmax", OP(softmax(x[0]))},
      {"softmax_first_axis", OP(softmax(x[0], 0))},
      {"attention", OP(attention(x[0], x[1], x[2]))},
      {"attention_causal", OP(attention(x[0], x[1], x[2], {.causal = true}))},
      {"dropout", OP(dropout(x[0], 0.1F, random_state))},
      {"cross_entropy", OP(cross_entropy(x[0], x[1]))},
      {"bce_with_logits", OP(binary_cross_entropy_with_logits(x[0], x[1]))},
      {"mse_loss", OP(mse_loss(x[0], x[1]))},
      {"smooth_l1_loss", OP(smooth_l1_loss(x[0], x[1]))}};
  return ops.at(name);
}

template <class Model, class... Arguments>
Function training_step(DType dtype, const Arguments&... arguments) {
  const auto model = std::make_shared<Model>(arguments...);
  const auto context = std::make_shared<CaptureContext>();
  return [=, optimizer = optim::AdamW(model->parameters(), {})](const Inputs& x) {
    Tensor loss;
    context->run([&] {
      const MixedPrecisionScope mixed(dtype);
      loss = cross_entropy((*model)(x[0]), x[1]);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
    });
    return loss;
  };
}

Function find(const std::string& name, DType dtype) {
  if (name == "resnet18") return training_step<example::ResNet18>(dtype);
  if (name == "resnet50") return training_step<example::ResNet50>(dtype);
  if (name == "unet") return training_step<example::UNet>(dtype, 3, 2, 32, 4);
  if (name == "vit") return training_step<example::VisionTransformer>(dtype);
  if (name == "gpt") return training_step<example::Transformer>(dtype, 1024, 768, 12, 12, 0.0F);
  if (name == "lstm") return training_step<example::StatelessLstm>(dtype, 256);
  if (name == "classifier") return training_step<example::Classifier>(dtype);
  if (name == "transformer") return training_step<example::Transformer>(dtype, 128, 128, 4, 4, 0.1F);
  if (name == "transformer_no_dropout") return training_step<example::Transformer>(dtype, 128, 128, 4, 4, 0.0F);
  return op(name);
}

Tensor make_input(std::string text, bool backward, DType dtype, Random& random) {
  std::replace(text.begin(), text.end(), ',', ' ');
  std::istringstream fields(text);
  int kind = 0;
  fields >> kind;
  Shape shape;
  for (int64_t size = 0; fields >> size;) shape.push_back(size);
  if (kind == kMask) return uniform(shape, -1, 1, random) > 0;
  if (kind > 0) return cast(uniform(shape, 0, static_cast<float>(kind), random), DType::kInt32);
  const Tensor values = cast(uniform(shape, 0.01F, 1, random), kind >= kFixed ? dtype : DType::kFloat32);
  return values.set_requires_grad(backward && (kind == kLeaf || kind == kWeight));
}

// The median over batches of calls that each last about a tenth of `seconds`, or one call.
double time_calls(const std::function<void()>& call, double seconds) {
  const Device device = current_device();
  const auto batch = [&](int64_t count) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < count; ++i) call();
    device.synchronize();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(count);
  };
  // A GPU first chooses its kernels and builds its graphs, with memory that later calls do not need.
  if (device.type() == "GPU") {
    batch(5);
    release_cached_memory(device);
    reset_memory_stats(device);
    batch(4);
  }
  batch(1);
  const auto count = static_cast<int64_t>(seconds / 10 / batch(1)) + 1;
  std::vector<double> times;
  while (std::accumulate(times.begin(), times.end(), 0.0) * static_cast<double>(count) < seconds) {
    times.push_back(batch(count));
  }
  std::sort(times.begin(), times.end());
  return times[(times.size() - 1) / 2];
}

double answer(const std::string& line, DType dtype) {
  std::istringstream fields(line);
  std::string name;
  double seconds = 0;
  bool backward = false;
  fields >> name >> seconds >> backward;
  Random random(0);
  Inputs inputs;
  for (std::string text; fields >> text;) inputs.push_back(make_input(text, backward, dtype, random));
  const Function function = find(name, dtype);
  if (!backward && current_device().type() == "GPU") {
    // There an op may put off its work until the result is used.
    return time_calls([&] { queued_address_of(function(inputs), Access::kRead); }, seconds);
  }
  if (!backward) return time_calls([&] { function(inputs); }, seconds);
  const Tensor seed = [](const Tensor& result) { return ones(result.shape(), result.dtype()); }(function(inputs));
  return time_calls([&] { function(inputs).backward(seed); }, seconds);
}

}  // namespace
}  // namespace berth

int main(int argc, char** argv) try {
  using namespace berth;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 3 || (arguments[2] != "float32" && arguments[2] != "bfloat16")) {
    throw InvalidArgument("usage: op_timer THREADS DEVICE float32|bfloat16");
  }
  set_num_threads(std::stoi(arguments[0]));
  const DeviceScope on(arguments[1]);
  const DType dtype = arguments[2] == "float32" ? DType::kFloat32 : DType::kBFloat16;
  const RunLength tuned(kStepsThatRepayTuning);  // As PyTorch is, by cudnn.benchmark.
  for (std::string line; std::getline(std::cin, line); std::cout << '\n' << std::flush) {
    try {
      const double seconds = answer(line, dtype);
      std::cout << seconds << ' ' << get_memory_info(current_device()).peak_reserved;
    } catch (const Error& error) {
      std::cerr << error.what() << '\n';
      std::cout << "failed";
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
