// A transformer's kernels on an emulated H100: the fused attention and its check, and what joins products and norms.
#include "examples/transformer.h"

#include <gmock/gmock.h>

#include "berth/placement/devices.h"
#include "kernels/cuda/cublas/gemm_runner.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/steps.h"
#include "tests/support/gpu.h"

namespace berth::kernels::cuda {
namespace {

using testing::HasSubstr;
using Transformers = EmulatedTest;
using Tensors = std::vector<Tensor>;

// A new card, which has checked nothing yet and fuses even a small attention.
Device new_card(std::function<void(const AttentionCall&)> after_attention = {}) {
  static int cards = 0;
  const std::string type = "ATTENDS" + std::string(1, static_cast<char>('A' + cards++));
  register_platform(emulated_platform(
      type, {.counts = &launches, .after_attention = std::move(after_attention), .fewest_attention_scores = 0}));
  return Device(type + ":0");
}

// The result and the inputs' gradients, in one list.
std::vector<float> values_and_gradients(const Device& device, DType dtype, const std::vector<Shape>& shapes,
                                        const std::function<Tensor(const Tensors&)>& function) {
  const DeviceScope on(device);
  const MixedPrecisionScope mixed(dtype);
  Random random(2);
  // Every dtype holds these exactly.
  const auto draw = [&](const Shape& shape) {
    return cast(cast(uniform(shape, -1, 1, random), DType::kBFloat16), DType::kFloat32);
  };
  Tensors inputs;
  for (const Shape& shape : shapes) inputs.push_back(draw(shape).set_requires_grad());
  const Tensor y = cast(function(inputs), DType::kFloat32);
  y.backward(draw(y.shape()));
  std::vector<float> all = y.to_vector();
  for (const Tensor& input : inputs) {
    const std::vector<float> gradient = input.grad().to_vector();
    all.insert(all.end(), gradient.begin(), gradient.end());
  }
  return all;
}

void expect_as_on_the_cpu(const Device& device, const std::vector<Shape>& shapes,
                          const std::function<Tensor(const Tensors&)>& function) {
  const std::vector<float> exact = values_and_gradients(Device("cpu"), DType::kFloat32, shapes, function);
  launches = {};
  EXPECT_LT(relative_distance(values_and_gradients(device, DType::kBFloat16, shapes, function), exact), 0x1p-6);
}

const std::vector<Shape> kGrouped = {{2, 4, 20, 16}, {2, 2, 27, 16}, {2, 2, 27, 8}};

Tensor after_a_cache(const Tensors& x) { return attention(x[0], x[1], x[2], {.causal = true, .offset = 7}); }

// Of a step after the first, which does not also make the optimizer's state.
LaunchCounts launches_of_a_gpt_step() {
  const DeviceScope on(dry_run_device(find_device("fused:0")));
  const example::Transformer model(1024, 768, 12, 12, 0);
  const optim::AdamW optimizer(model.parameters(), {});
  const Tensor bytes = zeros({16, 1024}, DType::kInt32);
  for (int step = 0; step < 2; ++step) {
    launches = {};
    const MixedPrecisionScope mixed;
    const Tensor loss = cross_entropy(model(bytes), bytes);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
  }
  return launches;
}

TEST_F(Transformers, AStepOfTheTwelveLayerGptHasAtMost600Kernels) {
  const LaunchCounts counts = launches_of_a_gpt_step();
  std::cout << "Berth's kernels: " << counts.own << ". Calls of cuBLASLt: " << counts.products
            << ", of cuDNN: " << counts.attention_forward << " forward and " << counts.attention_backward
            << " backward. In all: " << kernels_of(counts) << "\n"
            << testing::PrintToString(counts.shared) << "\n";
  EXPECT_LE(kernels_of(counts), 600);
}

TEST_F(Transformers, AttentionTakesMemoryInProportionToTheSequence) {
  const auto peak = [](int64_t tokens) {
    const Device device = dry_run_device(find_device("fused:0"));
    const DeviceScope on(device);
    const Tensor x = zeros({1, 8, tokens, 64}, DType::kBFloat16).set_requires_grad();
    sum(attention(x, x, x, {.causal = true})).backward();
    return get_memory_info(device).peak;
  };
  // The longer one is too long for the fused gradient. Its scores alone would take 16 GiB.
  EXPECT_LT(peak(1 << 15), size_t{1} << 30);
  EXPECT_EQ(launches.attention_backward, 0);
  peak(1 << 13);
  EXPECT_EQ(launches.attention_backward, 2);
}

TEST_F(Transformers, CudnnGetsTheAttentionsThatItCanDo) {
  const Device device = new_card();
  expect_as_on_the_cpu(device, kGrouped, after_a_cache);
  EXPECT_EQ(std::pair(launches.attention_forward, launches.attention_backward), std::pair(1, 1));

  // An odd depth, and a mask that ends in neither corner.
  expect_as_on_the_cpu(device, {{2, 4, 20, 12}, {2, 2, 27, 12}, {2, 2, 27, 8}}, after_a_cache);
  EXPECT_EQ(launches.attention_forward, 0);
  expect_as_on_the_cpu(device, {{2, 4, 20, 16}, {2, 2, 30, 16}, {2, 2, 30, 8}}, after_a_cache);
  EXPECT_EQ(launches.attention_forward, 0);
  values_and_gradients(device, DType::kFloat32, kGrouped, after_a_cache);
  EXPECT_EQ(launches.attention_forward, 0);
}

// Each head counts as a whole tile of scores, so many short ones are too large for one launch.
TEST_F(Transformers, AnAttentionThatIsCutIntoLaunchesIsTheWholeOne) {
  const auto run = [](const Device& device, int64_t samples, int64_t key_heads) {
    const DeviceScope on("cpu");
    Random random(3);
    const auto draw = [&](int64_t heads) {
      return cast(uniform({samples, heads, 16, 8}, -1, 1, random), DType::kBFloat16);
    };
    const Tensor q = draw(2 * key_heads).set_requires_grad();
    const Tensor kv = draw(key_heads).set_requires_grad();
    const DeviceScope there(device);
    attention(q, kv, kv, {.causal = true}).backward(q.detach());
    const DeviceScope back("cpu");
    return concat({q.grad(), kv.grad()}, 1);
  };
  const Device card = new_card();
  for (const auto& [samples, key_heads] : {std::pair{2, 4097}, {1, 8194}}) {
    launches = {};
    const Tensor cut = run(card, samples, key_heads);
    EXPECT_EQ(launches.attention_backward, 2);
    const DeviceScope on("cpu");
    // The two gradients of `kv` are added in another order.
    EXPECT_LE(max(abs(cut - run(Device("cpu"), samples, key_heads))).item(), 0x1p-5);
  }
}

TEST_F(Transformers, CublasGetsItsOwnNameForAnEpilogue) {
  const Matrix x{{nullptr, DType::kBFloat16}, 64};
  float given = 0;
  const auto named = [&](const float* bias, Epilogue epilogue, void* before) {
    const Matmul kernel{64, 64, 64, x, x, x, false, true, false, bias, {}, epilogue, before};
    const GemmDescriptors described(std::get<Gemm>(lower(kernel, nullptr).call), true);
    uint32_t name = 0;
    size_t size = 0;
    cublasLtMatmulDescGetAttribute(described.operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, &name, sizeof name, &size);
    return name;
  };
  EXPECT_EQ(named(nullptr, Epilogue::kNone, nullptr), CUBLASLT_EPILOGUE_DEFAULT);
  EXPECT_EQ(named(&given, Epilogue::kNone, nullptr), CUBLASLT_EPILOGUE_BIAS);
  EXPECT_EQ(named(&given, Epilogue::kRelu, nullptr), CUBLASLT_EPILOGUE_RELU_BIAS);
  EXPECT_EQ(named(nullptr, Epilogue::kTanhGelu, nullptr), CUBLASLT_EPILOGUE_GELU);
  EXPECT_EQ(named(&given, Epilogue::kTanhGelu, &given), CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
}

TEST_F(Transformers, AttentionsDropoutPassesTheCheckAndItsGradientHasTheSameMask) {
  const DeviceScope on(new_card());
  const Tensor zero = zeros({1, 1, 16, 16}, DType::kBFloat16);
  std::vector<float> identity(256);
  for (size_t i = 0; i < 256; i += 17) identity[i] = 1;
  const Tensor v = cast(constant(identity, zero.shape()), DType::kBFloat16).set_requires_grad();
  const Tensor weights = attention(zero, zero, v, {.dropout = 0.5F, .random_state = make_random_state(1)});
  weights.backward(v.detach());
  EXPECT_EQ(launches.attention_backward, 1);
  EXPECT_THAT(weights.to_vector(), testing::AllOf(testing::Contains(0), testing::Contains(0.125F)));
  EXPECT_EQ(transpose(v.grad(), 2, 3).to_vector(), weights.to_vector());
}

TEST_F(Transformers, AnAttentionThatFailsItsCheckRunsInBlocks) {
  const std::pair<const char*, Heads AttentionBackward::*> faults[] = {{"its result", nullptr},
                                                                       {"its queries", &AttentionBackward::dq},
                                                                       {"its keys", &AttentionBackward::dk},
                                                                       {"its values", &AttentionBackward::dv}};
  for (const auto& each : faults) {
    std::vector<std::string> warnings;
    set_log_sink([&](LogLevel level, std::string_view text) {
      if (level != LogLevel::kInfo) warnings.emplace_back(text);
    });
    const Device device = new_card([wrong = each.second](const AttentionCall& call) {
      if (call.is_backward != (wrong != nullptr)) return;
      const Matrix last = (call.is_backward ? call.operands.*wrong : call.operands.forward.y).matrix(1, 1, 138);
      kernels::store(last, 0, 7, 0.25F, true);
    });
    for (int call = 0; call < 2; ++call) expect_as_on_the_cpu(device, kGrouped, after_a_cache);
    set_log_sink({});
    EXPECT_EQ(launches.attention_forward, 0);
    EXPECT_THAT(warnings, testing::ElementsAre(testing::AllOf(HasSubstr("failed its check"), HasSubstr(each.first))));
  }
}

TEST_F(Transformers, AResidualAndACastJoinTheNorm) {
  const auto block = [](const Tensors& x) {
    const Tensor sum = x[0] + linear(x[0], x[1]);
    return sum + linear(layer_norm(sum, x[2], x[3]), x[1]);
  };
  expect_as_on_the_cpu(find_device("fused:0"), {{2, 5, 32}, {32, 32}, {32}, {32}}, block);
  EXPECT_EQ(launches.shared["LayerNorm"], 1);
  // Only the last sum is left.
  EXPECT_EQ(launches.shared["Elementwise<Arithmetic>"], 1);
}

TEST_F(Transformers, BiasAndActivationJoinTheProduct) {
  const std::vector<Shape> shapes = {{128, 16}, {128, 16}, {128}};
  for (Tensor (*activation)(const Tensor&) : {relu, gelu_tanh}) {
    expect_as_on_the_cpu(find_device("fused:0"), shapes,
                         [=](const Tensors& x) { return activation(linear(x[0], x[1], x[2])); });
    EXPECT_EQ(launches.products, 3);
    EXPECT_EQ(launches.shared["Elementwise<Unary>"] + launches.shared["Elementwise<Arithmetic>"], 0);
    // The product's own result is still there for another op.
    expect_as_on_the_cpu(find_device("fused:0"), shapes, [=](const Tensors& x) {
      const Tensor product = linear(x[0], x[1], x[2]);
      return activation(product) * product;
    });
  }
}

TEST_F(Transformers, AProductThatWaitsIsOfItsOperandsAtTheCall) {
  const DeviceScope on(find_device("fused:0"));
  const Tensor x = ones({128, 16}, DType::kBFloat16);
  const Tensor bias = ones({128});
  const Tensor product = linear(x, ones({128, 16}), bias);
  EXPECT_EQ(launches.products, 0);
  bias.fill(5);
  x.fill(0);
  EXPECT_THAT(relu(product).to_vector(), testing::Each(17));
}

TEST_F(Transformers, EvictedResultsOfAnEpilogueComeBackTheSame) {
  for (Tensor (*activation)(const Tensor&) : {relu, gelu_tanh}) {
    const auto run = [=](bool evicts) {
      const Device device = find_device("fused:0");
      launches = {};
      return values_and_gradients(device, DType::kBFloat16, {{128, 16}, {128, 16}, {128}}, [&](const Tensors& x) {
        Tensor y = linear(activation(linear(x[0], x[1], x[2])), transpose(x[1], 0, 1));
        // An allocation that cannot succeed evicts all that can go.
        if (evicts) {
          EXPECT_THROW(zeros({int64_t{1} << 40}), OutOfMemory);
        }
        return y;
      });
    };
    const std::vector<float> kept = run(false);
    const int products = launches.products;
    EXPECT_EQ(run(true), kept);
    EXPECT_EQ(launches.products, products + 1);
  }
}

TEST_F(Transformers, Tf32IsOnlyForThoseWhoAllowIt) {
  const ConvAxis axis{40, 40, 3, 1, 1};
  const auto uses_tf32 = [&](DType dtype) {
    const Matrix x{{nullptr, dtype}, 64};
    const Lowering conv = lower(ConvForward{{16, 64, 64, 1, axis, axis}, x, x.buffer, nullptr, x}, nullptr);
    ConvPlans plans = plan_for_h100(std::get<PackedConv>(conv.call));
    return std::pair(std::get<Gemm>(lower(Matmul{64, 64, 64, x, x, x}, nullptr).call).tf32,
                     dtype == DType::kFloat32 && plans.uses_tensor_cores(untuned_pick(plans, SIZE_MAX)));
  };
  EXPECT_EQ(uses_tf32(DType::kFloat32), std::pair(false, false));
  configure({.gpu_options = {.allow_tf32 = true}});
  EXPECT_EQ(uses_tf32(DType::kFloat32), std::pair(true, true));
  EXPECT_EQ(uses_tf32(DType::kBFloat16), std::pair(false, false));
  configure({.gpu_options = {.allow_tf32 = false}});
}

class TransformersOnACard : public testing::TestWithParam<std::string> {};

TEST_P(TransformersOnACard, AgreeWithTheCpuInTheFusedKernels) {
  if (const auto reason = test::reason_to_skip_gpu()) GTEST_SKIP() << *reason;
  const Device gpu("gpu:0");
  const LogSink outer = set_log_sink([&](LogLevel level, std::string_view text) {
    if (level != LogLevel::kInfo || text.find("runs in blocks") != text.npos) ADD_FAILURE() << text;
  });
  // The gradient of the last takes two launches.
  const std::vector<Shape> cases[] = {{{4, 8, 600, 64}, {4, 8, 600, 64}, {4, 8, 600, 64}},
                                      {{4, 8, 600, 32}, {4, 2, 607, 32}, {4, 2, 607, 64}},
                                      {{24, 12, 1024, 16}, {24, 12, 1024, 16}, {24, 12, 1024, 16}}};
  for (const std::vector<Shape>& shapes : cases) {
    for (const bool causal : {false, true}) {
      const auto attend = [&](const Tensors& x) {
        return attention(x[0], x[1], x[2], {.causal = causal, .offset = causal ? x[1].size(2) - x[0].size(2) : 0});
      };
      expect_as_on_the_cpu(gpu, shapes, attend);
      EXPECT_EQ(values_and_gradients(gpu, DType::kBFloat16, shapes, attend),
                values_and_gradients(gpu, DType::kBFloat16, shapes, attend));
    }
  }
  // Its check is the test.
  values_and_gradients(gpu, DType::kBFloat16, cases[0], [](const Tensors& x) {
    return attention(x[0], x[1], x[2], {.causal = true, .dropout = 0.1F, .random_state = make_random_state(1)});
  });
  for (Tensor (*activation)(const Tensor&) : {relu, gelu_tanh, gelu}) {
    expect_as_on_the_cpu(gpu, {{512, 768}, {768, 768}, {768}}, [=](const Tensors& x) {
      return activation(linear(layer_norm(x[0] + cast(x[0], DType::kBFloat16), x[2]), x[1] * 0.125, x[2] + 4));
    });
  }
  // cuBLASLt does not say what its ReLU makes of a NaN, and no op may swallow one.
  const auto of_nan = [](const Tensors& x) { return relu(linear(x[0] * NAN, x[1])); };
  const auto values = values_and_gradients(gpu, DType::kBFloat16, {{512, 768}, {768, 768}}, of_nan);
  EXPECT_TRUE(std::isnan(values[0]));
  set_log_sink(outer);
}

INSTANTIATE_TEST_SUITE_P(, TransformersOnACard, testing::Values("Gpu"), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace berth::kernels::cuda
