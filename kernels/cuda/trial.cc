#include "kernels/cuda/trial.h"

#include <cmath>

#include "host/divide_up.h"
#include "kernels/tuning.h"

namespace berth::kernels::cuda {
namespace {

// Fewer than the tiles of a check's images, so that blocks take several tiles and their sums are added.
constexpr int kCheckBlocks = 2;
// A depthwise kernel is the same for any number of channels. These fill two blocks and part of a third.
constexpr int kCheckDepthwiseChannels = 72;

// A table starts with NormCoefficients, and goes on with these rows.
enum Row { kOffset = 4, kSlope, kGamma, kBeta, kTableRows };

// Turns a stem's bytes into values from -1 to 1.
constexpr Affine kFromBytes{1 / 128.0F, -1};

// Each value may be off by a few of bfloat16's roundings, of itself and of a typical value. A wrong one is off by about
// a typical value.
bool are_close(const std::vector<float>& actual, const std::vector<float>& expected) {
  double squares = 0;
  for (const double value : expected) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
  return std::ranges::equal(actual, expected,
                            [typical](double a, double b) { return std::abs(a - b) <= (typical + std::abs(b)) / 32; });
}

}  // namespace

// Some tiles are incomplete, and with a stride of 2 one side is odd and one even.
OwnLayer layer_to_check(const OwnLayer& layer) {
  ConvShape shape = layer.shape;
  const int kernel = shape.y.kernel;
  const int stride = shape.y.stride;
  const auto axis = [&](int in) { return ConvAxis{in, (in - 1) / stride + 1, kernel, stride, kernel / 2}; };
  shape.batch = 2;
  shape.y = axis(kernel == 1 ? 9 : 4 * stride + 1);
  shape.x = axis((kTileWidth + 1) * stride);
  if (shape.groups > 1) shape.groups = shape.in_channels = shape.out_channels = kCheckDepthwiseChannels;
  return {layer.pass, layer.dtype, shape};
}

Trial::Trial(const OwnLayer& layer, Purpose purpose, const Card& card, const TrialBench* bench)
    : layer_(layer), purpose_(purpose), card_(card), bench_(bench) {
  const ConvShape& shape = layer.shape;
  const bool checks = purpose == Purpose::kCheck;
  const int64_t in_pixels = int64_t{shape.batch} * shape.y.in * shape.x.in;
  const int64_t out_pixels = int64_t{shape.batch} * shape.y.out * shape.x.out;
  raw_x_ = take(in_pixels, shape.in_channels, is_stem() ? DType::kUInt8 : layer.dtype);
  x_ = take(in_pixels, shape.in_channels, layer.dtype);
  // In a step too, the input's gradient takes the memory of a recomputed input.
  dx_ = checks ? take(in_pixels, shape.in_channels, layer.dtype) : x_;
  for (Array* array : {&y_, &dy_}) *array = take(out_pixels, shape.out_channels, layer.dtype);
  weights_ = take(1, weight_count(shape), layer.dtype);
  int parts = 1;
  if (layer.pass == OwnPass::kFusedBackward) {
    parts = checks ? kCheckBlocks : plan_fused(FusedPass::kBackward, shape, card).value_or(FusedGrid()).blocks;
  }
  weight_parts_ = take(parts, weights_.pitch, DType::kFloat32);
  x_table_ = take(kTableRows, shape.in_channels, DType::kFloat32);
  y_table_ = take(kTableRows, shape.out_channels, DType::kFloat32);
  // The libraries' workspace, and room for a 16-bit weight gradient. For a stem, cuDNN's fast engines also need a copy
  // of the image with a whole vector for each pixel.
  const int64_t padded_image = is_stem() ? in_pixels * kVectorBytes : 0;
  scratch_ = take(1, (checks ? 1 << 20 : 32 << 20) + padded_image + 2 * weights_.pitch, DType::kUInt8);
  if (bench != nullptr) require_scratch(taken_, bench->memory);
}

Trial::Array Trial::take(int64_t rows, int64_t cols, DType dtype) {
  const Array array{{{bench_ == nullptr ? nullptr : bench_->memory.data() + taken_, dtype}, cols}, rows};
  taken_ += divide_up(array.bytes(), size_t{256}) * 256;
  return array;
}

void Trial::fill(const Array& array, float low, float high, std::minstd_rand& random) const {
  std::vector<std::byte> host(array.bytes());
  std::uniform_real_distribution<float> value(low, high);
  for (int64_t i = 0; i < array.rows * array.pitch; ++i) {
    kernels::store(Buffer{host.data(), array.buffer.dtype}, i, value(random));
  }
  bench_->backend.upload(array.buffer.data, host.data(), host.size());
}

std::vector<float> Trial::read(const Array& array) const {
  std::vector<std::byte> host(array.bytes());
  bench_->backend.download(host.data(), array.buffer.data, host.size());
  std::vector<float> values(array.rows * array.pitch);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = load<float>(Buffer{host.data(), array.buffer.dtype}, i);
  return values;
}

std::vector<float> Trial::read_row(const Array& table, int64_t row) const {
  return read({{{table.row(row)}, table.pitch}, 1});
}

void Trial::launch(const Kernel& kernel, bool direct) const {
  bench_->executor.execute(kernel, card_, {static_cast<std::byte*>(scratch_.buffer.data), scratch_.bytes()}, direct);
}

void Trial::launch_fused(const Kernel& kernel) const {
  auto call = std::get<FusedCall>(choose_route(kernel, card_, nullptr));
  if (purpose_ == Purpose::kCheck) {
    call.grid.scratch_bytes = call.grid.scratch_bytes / call.grid.blocks * kCheckBlocks;
    call.grid.blocks = kCheckBlocks;
  }
  bench_->executor.execute(call, {static_cast<std::byte*>(scratch_.buffer.data), scratch_.bytes()});
}

// Forward, a check leaves the last channels as they are, so that the input has two parts.
int Trial::normalized_channels() const {
  const int all = layer_.shape.in_channels;
  const bool has_two_parts = purpose_ == Purpose::kCheck && layer_.pass == OwnPass::kFusedForward;
  return has_two_parts ? std::max(all - kFusedChannels, kFusedChannels) : all;
}

ConvInput Trial::input() const {
  const int all = layer_.shape.in_channels;
  if (is_stem()) return {1, {{all, raw_x_}}, kFromBytes.scale, kFromBytes.shift};
  const int first = normalized_channels();
  ConvInput x{1, {{first, raw_x_, x_table_.coefficients(), Activation::kSilu}}};
  if (first < all) {
    void* rest = static_cast<std::byte*>(x_.buffer.data) + first * size_of(layer_.dtype);
    x.parts[x.count++] = {all - first, {{rest, layer_.dtype}, x_.pitch}};
  }
  return x;
}

void Trial::write_input() const {
  if (!is_stem()) {
    return launch(
        NormApply{{x_.rows, normalized_channels()}, raw_x_, x_table_.coefficients(), Activation::kSilu, {}, x_});
  }
  Elementwise<Affine> convert;
  convert.rows = convert.axes.sizes[0] = 1;
  convert.cols = x_.rows * x_.pitch;
  convert.function = kFromBytes;
  convert.inputs[0].buffer = raw_x_.buffer;
  convert.out.buffer = x_.buffer;
  launch(convert);
}

NormParameterGradient Trial::input_norm(Activation activation) const {
  return {{x_.rows, x_.pitch},
          {raw_x_, dx_, x_table_.coefficients(), activation, x_table_.row(kOffset), x_table_.row(kSlope)},
          true,
          {{x_table_.row(kGamma)}},
          {{x_table_.row(kBeta)}}};
}

void Trial::fused_forward(bool own) const {
  const float* bias = purpose_ == Purpose::kCheck ? y_table_.row(kOffset) : nullptr;
  const NormFromBatch statistics{
      {y_.rows, y_.pitch},
      y_,
      {.gamma = y_table_.row(kGamma), .beta = y_table_.row(kBeta), .out = y_table_.coefficients()}};
  if (own) return launch_fused(FusedConvForward{layer_.shape, input(), weights_.buffer, bias, y_, statistics});
  write_input();
  launch(ConvForward{layer_.shape, x_, weights_.buffer, bias, y_}, purpose_ == Purpose::kTiming);
  launch(statistics);
}

void Trial::fused_backward(bool own) const {
  const ConvShape& shape = layer_.shape;
  const bool accumulates = purpose_ == Purpose::kCheck;
  const NormGradientOperands output{
      y_, dy_, y_table_.coefficients(), Activation::kSilu, y_table_.row(kOffset), y_table_.row(kSlope)};
  float* dweights = weight_parts_.row(0);
  if (own) {
    FusedConvBackward kernel{shape, input(), weights_.buffer, output, {}, accumulates, dweights};
    if (!is_stem()) {
      kernel.dx = dx_;
      kernel.input_norm = input_norm(Activation::kNone);
    }
    launch_fused(kernel);
    return launch(
        AddParts{{weights_.pitch}, {{dweights, dweights, weights_.pitch, static_cast<int>(weight_parts_.rows)}}});
  }
  const bool direct = purpose_ == Purpose::kTiming;
  write_input();
  launch(NormDataGradient{{y_.rows, y_.pitch}, output, dy_});
  launch(ConvWeightGradient{shape, x_, dy_, dweights}, direct);
  if (is_stem()) return;
  launch(ConvDataGradient{shape, dy_, weights_.buffer, dx_, accumulates}, direct);
  launch(input_norm(Activation::kSilu));
}

void Trial::issue(bool own) const {
  const TrainingScope not_worth_tuning(false);
  const ConvShape& shape = layer_.shape;
  const bool checks = purpose_ == Purpose::kCheck;
  switch (layer_.pass) {
    case OwnPass::kForward:
      return launch(ConvForward{shape, x_, weights_.buffer, checks ? y_table_.row(kOffset) : nullptr, y_}, own);
    case OwnPass::kDataGradient:
      return launch(ConvDataGradient{shape, dy_, weights_.buffer, dx_, checks}, own);
    case OwnPass::kWeightGradient:
      return launch(ConvWeightGradient{shape, x_, dy_, weight_parts_.row(0)}, own);
    case OwnPass::kFusedForward:
      return fused_forward(own);
    case OwnPass::kFusedBackward:
      return fused_backward(own);
  }
}

Trial::Results Trial::run(bool own) const {
  const TrainingScope not_worth_tuning(false);
  std::minstd_rand random;
  is_stem() ? fill(raw_x_, 0, 255, random) : fill(raw_x_, -1, 1, random);
  for (const Array* array : {&x_, &dx_, &y_, &dy_}) fill(*array, -1, 1, random);
  const auto reach = static_cast<float>(4 / std::sqrt(weights_.pitch / layer_.shape.out_channels));
  fill(weights_, -reach, reach, random);
  for (const Array* array : {&x_table_, &y_table_}) fill(*array, 0.25F, 1, random);
  issue(own);

  if (layer_.pass == OwnPass::kForward) return {read(y_)};
  if (layer_.pass == OwnPass::kDataGradient) return {read(dx_)};
  if (layer_.pass == OwnPass::kFusedForward) {
    Results results{read(y_), read_row(y_table_, 0), read_row(y_table_, 1)};
    if (!own) return results;
    // A result that is computed again must have the same bits, whichever kernel prepares its input then.
    write_input();
    const ConvInput written{1, {{layer_.shape.in_channels, x_}}};
    launch_fused(FusedConvForward{layer_.shape, written, weights_.buffer, y_table_.row(kOffset), y_});
    return read(y_) == results[0] ? results : Results();
  }
  if (layer_.pass == OwnPass::kWeightGradient || is_stem()) return {read_row(weight_parts_, 0)};
  launch(NormDataGradient{{x_.rows, x_.pitch}, input_norm(own ? Activation::kNone : Activation::kSilu).in, dx_});
  return {read(dx_), read_row(weight_parts_, 0), read_row(x_table_, kGamma), read_row(x_table_, kBeta)};
}

bool Trial::agrees() const {
  const Results own = run(true);
  return std::ranges::equal(own, run(false), are_close);
}

}  // namespace berth::kernels::cuda
