#include "kernels/cuda/lowering.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/kernels/geometry.h"
#include "kernels/cuda/kernels/lanes.h"
#include "kernels/shared/elementwise/dropout.h"
#include "kernels/tuning.h"

namespace berth::kernels::cuda {
namespace {

constexpr size_t kScratchAlignment = 256;

// A row-major matrix with its size.
struct Sized {
  Matrix matrix;
  int64_t rows = 0;
  int64_t cols = 0;

  // A single row's pitch is arbitrary, and cuBLAS rejects one below the row's length.
  int64_t pitch() const { return rows == 1 ? cols : matrix.pitch; }
  Strided strided() const { return {.buffer = matrix.buffer, .row_strides = {matrix.pitch}}; }
};

Sized input_of(const ConvShape& shape, const Matrix& x) {
  return {x, int64_t{shape.batch} * shape.y.in * shape.x.in, shape.in_channels};
}

Sized output_of(const ConvShape& shape, const Matrix& y) {
  return {y, int64_t{shape.batch} * shape.y.out * shape.x.out, shape.out_channels};
}

Sized weights_of(const ConvShape& shape, Buffer weights) {
  const int64_t cols = int64_t{shape.y.kernel} * shape.x.kernel * (shape.in_channels / shape.groups);
  return {{weights, cols}, shape.out_channels, cols};
}

// A row-major matrix is its own transpose in column-major order, so c = a * b is computed as c' = b' * a'.
Lowering product(const Sized& a, bool transpose_a, const Sized& b, bool transpose_b, const Sized& c, bool accumulate) {
  const auto operand = [](const Sized& stored, bool transposed) {
    return GemmOperand{stored.matrix.buffer, stored.cols, stored.rows, stored.pitch(), transposed};
  };
  Gemm gemm{operand(b, transpose_b), operand(a, transpose_a), operand(c, false), accumulate};
  gemm.tf32 = a.matrix.buffer.dtype == DType::kFloat32 && allows_tf32();
  return {.call = gemm};
}

// Null if `scratch` is.
std::byte* stage(Lowering& steps, std::byte* scratch, size_t bytes) {
  std::byte* data = scratch == nullptr ? nullptr : scratch + steps.staging_bytes;
  steps.staging_bytes += (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
  return data;
}

// How many equal parts of the pixels give a large card's multiprocessors two tiles of the result each.
int64_t parts_of_sum(int64_t pixels, const Sized& result) {
  constexpr int64_t kTiles = 264;
  constexpr int64_t kTileSide = 64;
  constexpr int64_t kFewestPixels = 512;
  constexpr int64_t kFewestParts = 8;
  const int64_t tiles = ((result.rows + kTileSide - 1) / kTileSide) * ((result.cols + kTileSide - 1) / kTileSide);
  for (int64_t parts = std::min(kTiles / tiles, pixels / kFewestPixels); parts >= kFewestParts; --parts) {
    if (pixels % parts == 0) return parts;
  }
  return 1;
}

// A few tiles of weights, summed over very many pixels, leave a card idle unless the sum is split, which cuBLASLt does
// not promise. So each part is a product of a batch, and those are added in float32.
Lowering pointwise_weight_gradient(Sized dy, Sized x, const Sized& dw, bool accumulate, std::byte* scratch) {
  const int64_t parts = parts_of_sum(x.rows, dw);
  if (parts == 1) return product(dy, true, x, false, dw, accumulate);
  x.rows = dy.rows = x.rows / parts;
  const int64_t weights = dw.rows * dw.cols;
  Lowering steps = product(dy, true, x, false, dw, false);
  auto& gemm = std::get<Gemm>(steps.call);
  gemm.batch = parts;
  gemm.a.batch_step = x.rows * x.pitch();
  gemm.b.batch_step = dy.rows * dy.pitch();
  gemm.c.batch_step = weights;
  gemm.c.buffer.data = stage(steps, scratch, parts * weights * sizeof(float));
  steps.add_parts = SumRows{{parts, weights}, {gemm.c.buffer, weights}, dw.matrix.buffer, 1, Term::kValue, accumulate};
  const size_t bytes = reduce_geometry(*steps.add_parts, SumRows::kSums).scratch_bytes;
  if (std::byte* memory = stage(steps, scratch, bytes)) steps.parts_scratch = {memory, bytes};
  return steps;
}

template <class F>
Elementwise<F> writing(const Sized& out) {
  Elementwise<F> kernel;
  kernel.rows = kernel.axes.sizes[0] = out.rows;
  kernel.cols = out.cols;
  kernel.out = out.strided();
  return kernel;
}

Elementwise<Copy> copy(const Sized& from, const Sized& to, bool accumulate) {
  auto kernel = writing<Copy>(to);
  kernel.inputs[0] = from.strided();
  kernel.accumulate = accumulate;
  // As one long row, packed matrices take vector accesses whatever their width.
  if (from.pitch() == from.cols && to.pitch() == to.cols) kernel.cols *= std::exchange(kernel.rows, 1);
  return kernel;
}

Elementwise<Arithmetic> bias_sum(const Strided& from, const float* bias, const Sized& to) {
  auto kernel = writing<Arithmetic>(to);
  kernel.function.op = Operator::kAdd;
  kernel.inputs[0] = from;
  kernel.inputs[1].buffer = {const_cast<float*>(bias), DType::kFloat32};
  return kernel;
}

// Gives each tensor that cuDNN cannot use where it is a packed stand-in in scratch memory.
Lowering convolution(PackedConv conv, const Sized& x, const Sized& w, const Sized& y, std::byte* scratch) {
  Lowering steps;
  const auto place = [&](const Sized& tensor, Direction writer) {
    const Buffer& buffer = tensor.matrix.buffer;
    const bool aligned = reinterpret_cast<uintptr_t>(buffer.data) % kVectorBytes == 0;
    if (aligned && tensor.pitch() == tensor.cols && buffer.dtype == conv.dtype) return buffer.data;

    void* data = stage(steps, scratch, tensor.rows * tensor.cols * size_of(conv.dtype));
    const Sized packed{{{data, conv.dtype}, tensor.cols}, tensor.rows, tensor.cols};
    if (conv.direction == writer) {
      steps.copy_out = copy(packed, tensor, std::exchange(conv.accumulate, false));
    } else {
      steps.copy_in.push_back(copy(tensor, packed, false));
    }
    return data;
  };
  conv.x = place(x, Direction::kDataGradient);
  conv.w = place(w, Direction::kWeightGradient);
  conv.y = place(y, Direction::kForward);
  conv.tf32 = conv.dtype == DType::kFloat32 && allows_tf32();
  steps.call = conv;
  return steps;
}

Lowering plain_product(const Matmul& kernel) {
  const Sized a = kernel.transpose_a ? Sized{kernel.a, kernel.k, kernel.m} : Sized{kernel.a, kernel.m, kernel.k};
  const Sized b = kernel.transpose_b ? Sized{kernel.b, kernel.n, kernel.k} : Sized{kernel.b, kernel.k, kernel.n};
  return product(a, kernel.transpose_a, b, kernel.transpose_b, {kernel.c, kernel.m, kernel.n}, kernel.accumulate);
}

// cuBLASLt wants the bias aligned, and in the result's dtype.
void add_epilogue(const Matmul& kernel, Lowering& steps, std::byte* scratch) {
  auto& gemm = std::get<Gemm>(steps.call);
  gemm.epilogue = kernel.epilogue;
  gemm.keeps_input = kernel.before_epilogue != nullptr;
  gemm.before_epilogue = kernel.before_epilogue;
  gemm.has_bias = kernel.bias != nullptr;
  if (!gemm.has_bias) return;
  const DType dtype = kernel.c.buffer.dtype;
  void* const staged = stage(steps, scratch, kernel.n * size_of(dtype));
  steps.copy_in.push_back(copy({{{const_cast<float*>(kernel.bias)}, kernel.n}, 1, kernel.n},
                               {{{staged, dtype}, kernel.n}, 1, kernel.n}, false));
  gemm.bias = staged;
}

Lowering attention(const AttentionBackward& operands, bool is_backward, std::byte* scratch) {
  const AttentionForward& in = operands.forward;
  AttentionCall call{operands, is_backward, is_deterministic()};
  Lowering steps;
  if (in.dropout > 0) {
    // Both halves of the int64 get the stream's number, so that no two streams' random numbers overlap.
    call.random_offset = stage(steps, scratch, sizeof(int64_t));
    steps.fill = writing<Fill>({{{call.random_offset}, 2}, 1, 2});
    steps.fill->function.value = from_bits(in.stream << 8);
  }
  const size_t bytes = in.shape.samples * in.shape.heads * in.shape.queries * sizeof(float);
  if (is_backward) call.products = reinterpret_cast<float*>(stage(steps, scratch, bytes));
  if (is_backward && !call.is_deterministic) {
    call.dq_sums = reinterpret_cast<float*>(stage(steps, scratch, bytes * in.shape.depth));
  }
  steps.call = call;
  return steps;
}

}  // namespace

void* GemmOperand::data(int64_t call, int64_t index_in_batch) const {
  return static_cast<std::byte*>(buffer.data) +
         (call * call_step + index_in_batch * batch_step) * size_of(buffer.dtype);
}

uint32_t GemmOperand::alignment() const {
  const uintptr_t steps = (leading | batch_step | call_step) * size_of(buffer.dtype);
  const uintptr_t bits = reinterpret_cast<uintptr_t>(buffer.data) | steps | kVectorBytes;
  return static_cast<uint32_t>(bits & -bits);
}

// Its fast kernels all have the epilogues, and need whole vectors.
bool takes_epilogue(const Matmul& kernel) {
  const Gemm gemm = std::get<Gemm>(plain_product(kernel).call);
  return kernel.batch[0].count * kernel.batch[1].count == 1 && !kernel.accumulate && kernel.m > 1 &&
         kernel.n % Lanes::kWidth == 0 && kernel.k % Lanes::kWidth == 0 && gemm.c.buffer.dtype == gemm.a.buffer.dtype &&
         std::min({gemm.a.alignment(), gemm.b.alignment(), gemm.c.alignment()}) == kVectorBytes;
}

Lowering lower(const Matmul& kernel, std::byte* scratch) {
  const Sized c{kernel.c, kernel.m, kernel.n};
  Lowering steps = plain_product(kernel);
  if ((kernel.bias != nullptr || kernel.epilogue != Epilogue::kNone) && takes_epilogue(kernel)) {
    add_epilogue(kernel, steps, scratch);
  } else if (kernel.bias != nullptr) {
    steps.add_bias = bias_sum(c.strided(), kernel.bias, c);
  }

  const bool first_is_longer = kernel.batch[0].count >= kernel.batch[1].count;
  const BatchAxis& batch = kernel.batch[first_is_longer ? 0 : 1];
  const BatchAxis& calls = kernel.batch[first_is_longer ? 1 : 0];
  auto& gemm = std::get<Gemm>(steps.call);
  const auto repeat = [&](GemmOperand& operand, int64_t BatchAxis::*step) {
    operand.batch_step = batch.*step;
    operand.call_step = calls.*step;
  };
  repeat(gemm.a, &BatchAxis::b_step);
  repeat(gemm.b, &BatchAxis::a_step);
  repeat(gemm.c, &BatchAxis::c_step);
  gemm.batch = batch.count;
  gemm.calls = calls.count;
  return steps;
}

Lowering lower(const ConvForward& kernel, std::byte* scratch) {
  const Sized x = input_of(kernel.shape, kernel.x);
  const Sized w = weights_of(kernel.shape, kernel.weights);
  const Sized y = output_of(kernel.shape, kernel.y);
  Lowering steps = kernel.shape.is_pointwise()
                       ? product(x, false, w, true, y, false)
                       : convolution({Direction::kForward, kernel.shape, kernel.x.buffer.dtype}, x, w, y, scratch);
  if (kernel.bias != nullptr) {
    // Adding the bias also brings a staged result to its place.
    const Strided result = steps.copy_out ? steps.copy_out->inputs[0] : y.strided();
    steps.add_bias = bias_sum(result, kernel.bias, y);
    steps.copy_out.reset();
  }
  return steps;
}

Lowering lower(const ConvDataGradient& kernel, std::byte* scratch) {
  const Sized dx = input_of(kernel.shape, kernel.dx);
  const Sized w = weights_of(kernel.shape, kernel.weights);
  const Sized dy = output_of(kernel.shape, kernel.dy);
  if (kernel.shape.is_pointwise()) return product(dy, false, w, false, dx, kernel.accumulate);
  return convolution({Direction::kDataGradient, kernel.shape, kernel.dy.buffer.dtype, kernel.accumulate}, dx, w, dy,
                     scratch);
}

// cuDNN writes a weight gradient in its operands' dtype, so a 16-bit one is rounded once on its way to float32.
Lowering lower(const ConvWeightGradient& kernel, std::byte* scratch) {
  const Sized x = input_of(kernel.shape, kernel.x);
  const Sized dw = weights_of(kernel.shape, {kernel.dweights, DType::kFloat32});
  const Sized dy = output_of(kernel.shape, kernel.dy);
  if (kernel.shape.is_pointwise()) return pointwise_weight_gradient(dy, x, dw, kernel.accumulate, scratch);
  return convolution({Direction::kWeightGradient, kernel.shape, kernel.x.buffer.dtype, kernel.accumulate}, x, dw, dy,
                     scratch);
}

Lowering lower(const AttentionForward& kernel, std::byte* scratch) { return attention({kernel}, false, scratch); }

Lowering lower(const AttentionBackward& kernel, std::byte* scratch) { return attention(kernel, true, scratch); }

// For the scores' gradients in a deterministic backward pass.
size_t workspace_cap(const AttentionCall& /*call*/) { return 512 << 20; }

// What cuBLAS's manual recommends for Hopper.
size_t workspace_cap(const Gemm& /*gemm*/) { return 32 << 20; }

// Leaves room for the copy with padded channels that tensor cores need of a three-channel image, and none for the
// engines that unfold every window.
size_t workspace_cap(const PackedConv& conv) {
  const ConvShape& shape = conv.shape;
  const int64_t elements = int64_t{shape.batch} * shape.y.in * shape.x.in * shape.in_channels +
                           int64_t{shape.batch} * shape.y.out * shape.x.out * shape.out_channels;
  return std::max<size_t>(32 << 20, 2 * elements * size_of(conv.dtype));
}

PlanKey plan_key(const Gemm& gemm) {
  const int flags = int{gemm.accumulate} | int{gemm.tf32} << 1 | int{gemm.has_bias} << 2 | int{gemm.keeps_input} << 3 |
                    static_cast<int>(gemm.epilogue) << 4;
  PlanKey key{flags, gemm.batch};
  size_t at = 2;
  for (const GemmOperand& operand : {gemm.a, gemm.b, gemm.c}) {
    for (const int64_t value :
         {operand.rows, operand.cols, operand.leading, operand.batch_step, int64_t{operand.transposed},
          int64_t{operand.alignment()}, static_cast<int64_t>(operand.buffer.dtype)}) {
      key[at++] = value;
    }
  }
  return key;
}

PlanKey plan_key(const PackedConv& conv) {
  const ConvShape& shape = conv.shape;
  PlanKey key{static_cast<int>(conv.direction),
              static_cast<int>(conv.dtype),
              conv.accumulate,
              shape.batch,
              shape.in_channels,
              shape.out_channels,
              shape.groups};
  size_t at = 7;
  for (const ConvAxis& axis : {shape.y, shape.x}) {
    for (const int value : {axis.in, axis.out, axis.kernel, axis.stride, axis.padding, axis.dilation})
      key[at++] = value;
  }
  key.back() = int{conv.tf32};
  return key;
}

PlanKey plan_key(const AttentionCall& call) {
  const AttentionBackward& all = call.operands;
  const AttentionForward& in = all.forward;
  const AttentionShape& shape = in.shape;
  // The key has no room for all the steps, so it holds a hash of them.
  uint64_t steps = 0;
  for (const Heads& x : {in.q, in.k, in.v, in.y, all.dy, all.dq, all.dk, all.dv}) {
    for (const int64_t step : {x.sample_step, x.head_step, x.token_step}) steps = scramble(steps + kGoldenRatio + step);
  }
  return {call.is_backward,
          call.is_deterministic,
          in.log_sums != nullptr,
          static_cast<int64_t>(in.q.buffer.dtype),
          shape.samples,
          shape.heads,
          shape.key_heads,
          shape.queries,
          shape.keys,
          shape.depth,
          shape.value_depth,
          shape.causal,
          shape.offset,
          bits_of(in.dropout),
          static_cast<int64_t>(steps)};
}

}  // namespace berth::kernels::cuda
