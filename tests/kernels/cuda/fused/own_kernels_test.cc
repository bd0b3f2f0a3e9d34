// Each of Berth's convolution kernels against the CPU's separate ones. Nothing here calls cuDNN or cuBLASLt, not even
// for a check, so a sanitizer that fails inside those can run it.
#include "berth/berth.h"
#include "berth/core/interop.h"
#include "kernels/shared/fused_conv.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/fused/layers.h"
#include "tests/kernels/cuda/steps.h"
#include "tests/support/gpu.h"

namespace berth::kernels::cuda {
namespace {

using Results = std::vector<std::vector<float>>;

// These are for packed tensors.
int64_t cols(const Tensor& x) { return x.shape()[-1]; }
int64_t rows(const Tensor& x) { return x.numel() / cols(x); }
Buffer buffer(const Tensor& x) { return {address_of(x, Access::kWrite), x.dtype()}; }
Matrix matrix(const Tensor& x) { return {buffer(x), cols(x)}; }
template <class T = float>
T* data(const Tensor& x) {
  return static_cast<T*>(buffer(x).data);
}

// A layer's operands, with the same values on every device.
class LayerTensors {
 public:
  LayerTensors(const Device& device, const Layer& layer, DType dtype)
      : on_(device),
        shape_(shape_of(layer, 2, 5 * layer.stride - 1, 23 * layer.stride)),
        is_stem_(layer.in == kStemColours),
        raw_(random(in_shape(), is_stem_ ? DType::kUInt8 : dtype)),
        x_(random(in_shape(), dtype)),
        dx_(random(in_shape(), dtype)),
        y_(random(out_shape(), dtype)),
        dy_(random(out_shape(), dtype)),
        weights_(random({weight_count(shape_)}, dtype)),
        dweights_(zeros({weight_count(shape_)})),
        x_table_(random({8, layer.in}, DType::kFloat32)),
        y_table_(random({8, layer.out}, DType::kFloat32)) {}

  Results plain() const {
    launch(ConvForward{shape_, matrix(x_), buffer(weights_), nullptr, matrix(y_)});
    plain_gradients();
    return {y_.to_vector(), dx_.to_vector(), dweights_.to_vector()};
  }

  Results forward(bool fused) const {
    const NormFromBatch statistics{
        {rows(y_), cols(y_)},
        matrix(y_),
        {.gamma = row(y_table_, 6), .beta = row(y_table_, 7), .out = coefficients(y_table_)}};
    if (fused) {
      launch(FusedConvForward{shape_, input(), buffer(weights_), nullptr, matrix(y_), statistics});
    } else {
      write_input();
      launch(ConvForward{shape_, matrix(x_), buffer(weights_), nullptr, matrix(y_)});
      launch(statistics);
    }
    return {y_.to_vector(), y_table_.to_vector()};
  }

  Results backward(bool fused) const {
    const NormGradientOperands output = gradient_operands(y_, dy_, y_table_, Activation::kSilu);
    const NormParameterGradient sums{
        {is_stem_ ? 0 : rows(x_), cols(x_)},
        gradient_operands(raw_, dx_, x_table_, fused ? Activation::kNone : Activation::kSilu)};
    if (fused) {
      // No card has more blocks than these images have tiles, and the parts that stay zero add nothing.
      constexpr int kMaxParts = 16;
      const Tensor parts = zeros({kMaxParts, dweights_.numel()});
      launch(FusedConvBackward{shape_, input(), buffer(weights_), output, is_stem_ ? Matrix() : matrix(dx_), false,
                               data(parts), sums, kMaxParts});
      launch(AddParts{{dweights_.numel()}, {{data(parts), data(dweights_), dweights_.numel(), kMaxParts}}});
    } else {
      write_input();
      launch(NormDataGradient{{rows(y_), cols(y_)}, output, matrix(dy_)});
      plain_gradients();
      if (!is_stem_) launch(sums);
    }
    if (!is_stem_) launch(NormDataGradient{{rows(x_), cols(x_)}, sums.in, matrix(dx_)});
    return {dx_.to_vector(), dweights_.to_vector()};
  }

 private:
  Shape in_shape() const { return {shape_.batch, shape_.y.in, shape_.x.in, shape_.in_channels}; }
  Shape out_shape() const { return {shape_.batch, shape_.y.out, shape_.x.out, shape_.out_channels}; }
  Tensor random(const Shape& shape, DType dtype) {
    const bool is_bytes = dtype == DType::kUInt8;
    return cast(uniform(shape, is_bytes ? 0 : -1, is_bytes ? 255 : 1, random_), dtype);
  }

  static float* row(const Tensor& table, int index) { return data(table) + index * cols(table); }
  static NormCoefficients coefficients(const Tensor& table) {
    return {row(table, 0), row(table, 1), row(table, 2), row(table, 3)};
  }
  static NormGradientOperands gradient_operands(const Tensor& x, const Tensor& dy, const Tensor& table,
                                                Activation activation) {
    return {matrix(x), matrix(dy), coefficients(table), activation, row(table, 4), row(table, 5)};
  }

  // Past the runtime, which would first have the kernel checked against the libraries.
  void launch(const Kernel& kernel) const {
    Backend& backend = x_.device().backend();
    const Tensor scratch = empty({static_cast<int64_t>(backend.scratch_need(kernel).wanted)}, DType::kUInt8);
    backend.launch(kernel, {data<std::byte>(scratch), static_cast<size_t>(scratch.numel())});
  }

  ConvInput input() const {
    if (is_stem_) return {1, {{kStemColours, matrix(raw_)}}, 1 / 64.0F, -2};
    return {1, {{shape_.in_channels, matrix(raw_), coefficients(x_table_), Activation::kSilu}}};
  }
  void write_input() const {
    if (is_stem_) return x_.copy_from(affine(raw_, 1 / 64.0F, -2, x_.dtype()));
    launch(NormApply{{rows(x_), cols(x_)}, matrix(raw_), coefficients(x_table_), Activation::kSilu, {}, matrix(x_)});
  }
  void plain_gradients() const {
    launch(ConvWeightGradient{shape_, matrix(x_), matrix(dy_), data(dweights_)});
    if (!is_stem_) launch(ConvDataGradient{shape_, matrix(dy_), buffer(weights_), matrix(dx_)});
  }

  DeviceScope on_;
  Random random_{7};
  ConvShape shape_;
  bool is_stem_;
  Tensor raw_, x_, dx_, y_, dy_, weights_, dweights_, x_table_, y_table_;
};

class OwnKernels : public EmulatedTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    EmulatedTest::SetUp();
    if (IsSkipped() || GetParam() != "Gpu") return;
    if (const auto reason = test::reason_to_skip_gpu()) GTEST_SKIP() << *reason;
  }

  // Calls run(operands, whether they are on the device under test) for both devices.
  static void expect_as_on_cpu(std::span<const Layer> layers,
                               const std::function<Results(const LayerTensors&, bool)>& run) {
    const Device device = find_device(GetParam() + ":0");
    std::vector dtypes{DType::kBFloat16};
    if (GetParam() == "Gpu") dtypes.push_back(DType::kFloat16);
    for (const DType dtype : dtypes) {
      for (const Layer& layer : layers) {
        SCOPED_TRACE(testing::PrintToString(std::vector{layer.in, layer.out, layer.kernel, layer.stride}));
        const Results expected = run(LayerTensors(Device("cpu"), layer, dtype), false);
        Results actual;
        try {
          actual = run(LayerTensors(device, layer, dtype), true);
        } catch (const InvalidArgument& error) {
          // Another card than an H100 may lack the shared memory for a layer.
          if (GetParam() == "Gpu" && std::string_view(error.what()).find("no fused kernel") != std::string::npos)
            continue;
          throw;
        }
        for (size_t i = 0; i < expected.size(); ++i)
          EXPECT_LT(relative_distance(actual.at(i), expected[i]), 0x1p-7) << i;
      }
    }
    EXPECT_EQ(launches.products + launches.convolutions[0] + launches.convolutions[1] + launches.convolutions[2], 0);
  }
};

TEST_P(OwnKernels, Direct) {
  constexpr Layer kLayers[] = {depthwise(40, 1), depthwise(72, 2), {3, 24, 3, 2}};
  expect_as_on_cpu(kLayers, [](const LayerTensors& operands, bool /*is_own*/) { return operands.plain(); });
}

TEST_P(OwnKernels, FusedForward) { expect_as_on_cpu(kForwardLayers, &LayerTensors::forward); }

TEST_P(OwnKernels, FusedBackward) { expect_as_on_cpu(kBackwardLayers, &LayerTensors::backward); }

INSTANTIATE_TEST_SUITE_P(, OwnKernels, testing::Values("Fused", "Gpu"), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace berth::kernels::cuda
