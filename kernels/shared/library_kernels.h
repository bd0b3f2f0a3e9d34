// Arguments of the kernels that each back end implements in its own way. No dimension is zero. Operands share one
// floating dtype unless noted, products are accumulated in float32, and float32 means TF32 only with
// allows_tf32().
#pragma once

#include "kernels/shared/attention.h"
#include "kernels/shared/kernel.h"

namespace berth::kernels {

// Repeats a product, with each operand this many elements further on. `a` and `b` may stand still.
struct BatchAxis {
  int64_t count = 1;
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t c_step = 0;
};

// What a library can apply to a product before it stores it.
enum class Epilogue : uint8_t { kNone, kRelu, kTanhGelu };

// c[m, n] = a[m, k] * b[k, n]. A transposed operand is stored as [k, m] or [n, k]. `c` may be float32 whatever the
// operands' dtype.
struct Matmul {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix a;
  Matrix b;
  Matrix c;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  const float* bias = nullptr;  // Optional, for one product that does not accumulate. It has a value for each column.
  BatchAxis batch[2];           // Two, so that attention's heads need no copy.
  // Only if Backend::support() takes the kernel: c = epilogue(a * b + bias).
  Epilogue epilogue = Epilogue::kNone;
  void* before_epilogue = nullptr;  // Optional, for kTanhGelu. It is laid out as `c`, and gets a * b + bias.
};

// One spatial axis of a cross-correlation. `padding` zeros lie on both sides.
struct ConvAxis {
  int in = 1;
  int out = 1;
  int kernel = 1;
  int stride = 1;
  int padding = 0;
  int dilation = 1;

  bool operator==(const ConvAxis&) const = default;
};

// Images are NHWC, and may be channel slices. Weights are packed as [out_channels, y.kernel, x.kernel, in_channels /
// groups].
struct ConvShape {
  int batch = 1;
  int in_channels = 1;
  int out_channels = 1;
  int groups = 1;
  ConvAxis y;
  ConvAxis x;

  // Whether the convolution is a matrix product, with a row for each pixel.
  bool is_pointwise() const {
    const auto fits = [](const ConvAxis& axis) { return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0; };
    return groups == 1 && fits(y) && fits(x);
  }

  bool operator==(const ConvShape&) const = default;
};

// `bias` is optional.
struct ConvForward {
  ConvShape shape;
  Matrix x;
  Buffer weights;
  const float* bias = nullptr;
  Matrix y;
};

struct ConvDataGradient {
  ConvShape shape;
  Matrix dy;
  Buffer weights;
  Matrix dx;
  bool accumulate = false;
};

struct ConvWeightGradient {
  ConvShape shape;
  Matrix x;
  Matrix dy;
  float* dweights = nullptr;
  bool accumulate = false;
};

BERTH_KERNEL_FAMILY(LibraryKernels, Matmul, ConvForward, ConvDataGradient, ConvWeightGradient, AttentionForward,
                    AttentionBackward);

}  // namespace berth::kernels
