// Each message names the op, the values that it got and what it expected.
#include "tests/support/errors.h"

#include <gtest/gtest.h>

#include "berth/core/ops/batch_norm.h"
#include "berth/core/ops/convolution.h"
#include "berth/core/ops/creation.h"
#include "berth/core/ops/dropout.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/indexing.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/loss.h"
#include "berth/core/ops/matmul.h"
#include "berth/core/ops/multibox.h"
#include "berth/core/ops/normalization.h"
#include "berth/core/ops/precision.h"
#include "berth/core/ops/reduction.h"
#include "berth/core/ops/softmax.h"
#include "berth/core/ops/spatial.h"
#include "berth/core/ops/update.h"
#include "berth/core/ops/vision.h"
#include "berth/host/error.h"
#include "berth/placement/scope.h"
#include "tests/support/test_device.h"

#define EXPECT_REFUSED(expression, ...) EXPECT_ERROR(InvalidArgument, expression, __VA_ARGS__)

namespace berth {
namespace {

class OpErrors : public ::testing::Test {
 protected:
  DeviceScope on_{"cpu"};
  Tensor matrix_ = zeros({2, 3});
  Tensor image_ = zeros({1, 4, 5, 6});
  Tensor bytes_ = zeros({1, 4, 5, 6}, DType::kUInt8);
  Tensor channels_ = zeros({6});
};

TEST_F(OpErrors, Creation) {
  Random random(0);
  EXPECT_REFUSED(constant({1, 2, 3}, {2, 2}), "constant: ", "3 values", "expected 4", "[2, 2]");
  EXPECT_REFUSED(from_bytes({}, {3}, DType::kFloat16), "from_bytes: ", "0 bytes", "expected 6");
  EXPECT_REFUSED(uniform({2}, 3, 1, random), "uniform: ", "[3, 1)");
  EXPECT_REFUSED(zeros({2, -3}), "[2, -3]", "negative");
  EXPECT_REFUSED(empty({1LL << 40, 1LL << 40}), "1099511627776", "at most");
  EXPECT_REFUSED(full({1, 1, 1, 1, 1, 1, 1}, 0), "at most 6 axes");
  EXPECT_THROW(empty({1LL << 50}), OutOfMemory);
}

TEST_F(OpErrors, Elementwise) {
  EXPECT_REFUSED(matrix_ + zeros({4, 3}), "add: ", "[2, 3]", "[4, 3]", "broadcast");
  EXPECT_REFUSED(matrix_ - zeros({2}), "subtract: ", "[2, 3]", "[2]");
  EXPECT_REFUSED(matrix_ * cast(matrix_, DType::kBFloat16), "multiply: ", "float32", "bfloat16", "one dtype");
  EXPECT_REFUSED(matrix_ / Tensor(), "divide: ", "undefined");
  EXPECT_REFUSED(affine(matrix_, 1, 0, DType::kInt32), "affine: ", "int32", "floating");
  EXPECT_REFUSED(relu(bytes_), "relu: ", "uint8", "floating");
  EXPECT_REFUSED(relu6(bytes_), "relu6: ", "uint8");
  EXPECT_REFUSED(sigmoid(Tensor()), "sigmoid: ", "undefined");
  EXPECT_REFUSED(silu(bytes_), "silu: ", "uint8");
  EXPECT_REFUSED(softplus(bytes_), "softplus: ", "uint8");
  EXPECT_REFUSED(clamp(matrix_, 2, 1), "clamp: ", "[2, 1]");
  EXPECT_REFUSED(matrix_ < channels_, "less: ", "[2, 3]", "[6]", "broadcast");
  EXPECT_REFUSED(where(matrix_, 1, 0), "where: ", "float32", "uint8");
  EXPECT_REFUSED(where(bytes_, matrix_, 0), "where: ", "[1, 4, 5, 6]", "[2, 3]");
}

TEST_F(OpErrors, Layout) {
  EXPECT_REFUSED(slice(matrix_, 2, 0, 1), "slice: ", "[2, 3]", "axis 2");
  EXPECT_REFUSED(slice(matrix_, 1, 2, 4), "slice: ", "[2, 4)", "[2, 3]");
  EXPECT_REFUSED(slice(matrix_, 1, 2, 1), "slice: ", "[2, 1)");
  EXPECT_REFUSED(permute(matrix_, {0, -2}), "permute: ", "[0, -2]", "[2, 3]");
  EXPECT_REFUSED(permute(matrix_, {0}), "permute: ", "[0]");
  EXPECT_REFUSED(reshape(matrix_, {4, -1}), "reshape: ", "[4, -1]", "6 elements");
  EXPECT_REFUSED(reshape(matrix_, {-1, -1}), "reshape: ", "[-1, -1]");
  EXPECT_REFUSED(reshape(zeros({0}), {0, -1}), "reshape: ", "[0, -1]");
  EXPECT_REFUSED(concat({}, 0), "concat: ", "at least one");
  EXPECT_REFUSED(concat({matrix_, zeros({2, 4})}, 0), "concat: ", "[2, 3]", "[2, 4]", "axis 0");
  EXPECT_REFUSED(concat({image_, bytes_}, 0), "concat: ", "float32", "uint8");
  EXPECT_REFUSED(concat({matrix_}, -3), "concat: ", "axis -3");
  EXPECT_REFUSED(squeeze(matrix_, 0), "squeeze: ", "axis 0", "[2, 3]");
  EXPECT_REFUSED(unsqueeze(matrix_, 3), "unsqueeze: ", "axis 3");
  EXPECT_REFUSED(select(matrix_, 1, -4), "select: ", "index -4");
  EXPECT_REFUSED(split(matrix_, 1, 0), "split: ", "size is 0");
  EXPECT_REFUSED(broadcast_to(matrix_, {4, 3}), "broadcast_to: ", "[2, 3]", "[4, 3]");
  EXPECT_REFUSED(stack({matrix_, channels_}), "stack: ", "[2, 3]", "[6]");
  EXPECT_REFUSED(pad(matrix_, 0, -1, 0), "pad: ", "-1 before");
  EXPECT_REFUSED(contiguous(Tensor()), "undefined");
  EXPECT_REFUSED(cast(Tensor(), DType::kFloat16), "undefined");
  EXPECT_REFUSED(to(Tensor(), Device("cpu")), "undefined");
}

TEST_F(OpErrors, ReductionsAndMatmul) {
  EXPECT_REFUSED(var(bytes_, 0), "var: ", "uint8", "floating");
  EXPECT_REFUSED(sum(matrix_, 2), "sum: ", "[2, 3]", "axis 2");
  EXPECT_REFUSED(mean(matrix_, {1, -1}), "mean: ", "[1, -1]", "once");
  EXPECT_REFUSED(max(zeros({2, 0}), 1), "max: ", "[2, 0]", "no elements");
  EXPECT_REFUSED(argmin(zeros({0}), 0), "argmin: ", "0 elements");
  EXPECT_REFUSED(mean(Tensor()), "mean: ", "undefined");
  EXPECT_REFUSED(matmul(matrix_, matrix_), "matmul: ", "[2, 3] and [2, 3]", "[..., m, k] and [..., k, n]");
  EXPECT_REFUSED(matmul(matrix_, zeros({2})), "matmul: ", "[2, 3] and [2]");
  EXPECT_REFUSED(matmul(zeros({4, 2, 3}), zeros({5, 3, 2})), "matmul: ", "[4, 2, 3]", "[5, 3, 2]", "broadcast");
  EXPECT_REFUSED(linear(matrix_, zeros({3, 4})), "linear: ", "[2, 3]", "[3, 4]", "[n, k]");
  EXPECT_REFUSED(linear(matrix_, matrix_, channels_), "linear: ", "bias", "[6]", "[2]");
  EXPECT_REFUSED(matmul(matrix_, zeros({3, 2}, DType::kFloat16)), "matmul: ", "float16", "float32");
}

TEST_F(OpErrors, Convolution) {
  const Tensor weights = zeros({4, 3, 3, 6});
  EXPECT_REFUSED(conv2d(matrix_, weights), "conv2d: ", "[2, 3]", "[N, H, W, C]");
  EXPECT_REFUSED(conv2d(bytes_, weights), "conv2d: ", "uint8");
  EXPECT_REFUSED(conv2d(image_, zeros({4, 6, 3, 3})), "conv2d: ", "[1, 4, 5, 6]", "[4, 6, 3, 3]");
  EXPECT_REFUSED(conv2d(image_, cast(weights, DType::kBFloat16)), "conv2d: ", "bfloat16", "float32");
  EXPECT_REFUSED(conv2d(image_, weights, channels_), "conv2d: ", "bias", "[6]", "[4]");
  EXPECT_REFUSED(conv2d(image_, zeros({4, 3, 3, 2}), {}, {.groups = 3}), "conv2d: ", "3 groups");
  EXPECT_REFUSED(conv2d(image_, weights, {}, {.groups = 0}), "conv2d: ", "0 groups");
  EXPECT_REFUSED(conv2d(image_, weights, {}, {.stride = {1, 0}}), "conv2d: ", "width", "stride 0");
  EXPECT_REFUSED(conv2d(image_, weights, {}, {.padding = -1}), "conv2d: ", "padding -1");
  EXPECT_REFUSED(conv2d(image_, weights, {}, {.padding = INT32_MAX}), "conv2d: ", "padding 2147483647");
  EXPECT_REFUSED(conv2d(image_, weights, {}, {.dilation = 2}), "conv2d: ", "spans 5", "height is 4");
}

TEST_F(OpErrors, TransposedConvolution) {
  const Tensor weights = zeros({6, 3, 3, 4});
  EXPECT_REFUSED(conv_transpose2d(image_, zeros({4, 3, 3, 6})), "conv_transpose2d: ", "[1, 4, 5, 6]", "[4, 3, 3, 6]");
  EXPECT_REFUSED(conv_transpose2d(image_, weights, {}, {.stride = 2}, 2), "conv_transpose2d: ", "output padding of 2");
  EXPECT_REFUSED(conv_transpose2d(image_, weights, {}, {.padding = 3}), "conv_transpose2d: ", "height of 4",
                 "one of 0");
}

TEST_F(OpErrors, Indices) {
  const Tensor indices = arange(4) - 1;
  EXPECT_REFUSED(embedding(indices, matrix_), "embedding: ", "index -1 at position 0", "below 2");
  EXPECT_REFUSED(index_select(matrix_, 1, indices + 1), "index_select: ", "index 3 at position 3", "below 3");
  EXPECT_REFUSED(cross_entropy(matrix_, arange(2) + 2), "cross_entropy: ", "index 3 at position 1", "below 3");
  EXPECT_REFUSED(gather(matrix_, 1, zeros({3, 1}, DType::kInt32)), "gather: ", "[3, 1]", "[2, 3]");
  EXPECT_REFUSED(gather(matrix_, 1, matrix_), "gather: ", "float32", "int32");
  EXPECT_REFUSED(embedding(arange(2), matrix_, 2), "embedding: ", "padding index is 2");
}

TEST_F(OpErrors, LayersAndLosses) {
  EXPECT_REFUSED(softmax(matrix_, 2), "softmax: ", "axis 2");
  EXPECT_REFUSED(attention(matrix_, matrix_, zeros({3, 3})), "attention: ", "[2, 3]", "[3, 3]");
  EXPECT_REFUSED(attention(matrix_, matrix_, matrix_, {.offset = 1}), "attention: ", "offset is 1", "causal");
  EXPECT_REFUSED(attention(zeros({1, 3, 2, 2}), zeros({1, 2, 2, 2}), zeros({1, 2, 2, 2})), "attention: ", "divide");
  EXPECT_REFUSED(attention(matrix_, matrix_, matrix_, {.mask = matrix_}), "attention: ", "mask", "[2, 2]");
  EXPECT_REFUSED(attention(matrix_, matrix_, matrix_, {.dropout = 0.5F}), "attention: ", "random state", "undefined");
  EXPECT_REFUSED(dropout(matrix_, 2, make_random_state(0)), "dropout: ", "probability is 2");
  EXPECT_REFUSED(layer_norm(matrix_, channels_), "layer_norm: ", "gamma", "[6]", "[3]");
  EXPECT_REFUSED(group_norm(image_, 4), "group_norm: ", "[1, 4, 5, 6]", "4 groups");
  EXPECT_REFUSED(mse_loss(matrix_, zeros({3})), "mse_loss: ", "[2, 3]", "[3]");
  EXPECT_REFUSED(cross_entropy(matrix_, zeros({2})), "cross_entropy: ", "float32 [2]", "int32");
  EXPECT_REFUSED(cross_entropy(matrix_, matrix_, {.label_smoothing = 2}), "cross_entropy: ", "smoothing is 2");
  EXPECT_REFUSED(MixedPrecisionScope(DType::kInt32), "int32", "floating");
}

TEST_F(OpErrors, BatchNorm) {
  const auto norm = [&](const Tensor& x, const BatchNormOptions& options) {
    return batch_norm(x, channels_, channels_, {channels_, channels_}, options);
  };
  EXPECT_REFUSED(norm(channels_, {}), "batch_norm: ", "[6]", "[N, ..., C]");
  EXPECT_REFUSED(norm(matrix_, {}), "batch_norm: ", "gamma", "[6]", "[3]");
  EXPECT_REFUSED(batch_norm(image_, channels_, channels_, {}), "batch_norm: ", "running mean", "undefined");
  EXPECT_REFUSED(norm(image_, {.momentum = 2}), "batch_norm: ", "momentum 2");
  EXPECT_REFUSED(norm(image_, {.epsilon = -1}), "batch_norm: ", "epsilon -1");
  EXPECT_REFUSED(norm(image_, {.residual = matrix_}), "batch_norm: ", "residual", "[2, 3]", "[1, 4, 5, 6]");
  EXPECT_REFUSED(norm(image_, {.backup = {zeros({6}), zeros({5})}}), "batch_norm: ", "variance's backup", "[5]");
  EXPECT_REFUSED(norm(image_, {.into = image_}), "batch_norm: ", "overlaps");
}

TEST_F(OpErrors, Spatial) {
  EXPECT_REFUSED(max_pool2d(matrix_), "max_pool2d: ", "[2, 3]", "[N, H, W, C]");
  EXPECT_REFUSED(max_pool2d(image_, {.size = 17}), "max_pool2d: ", "size 17", "16");
  EXPECT_REFUSED(max_pool2d(image_, {.size = 3, .padding = 2}), "max_pool2d: ", "padding 2");
  EXPECT_REFUSED(max_pool2d(image_, {.size = 5}), "max_pool2d: ", "5", "[1, 4, 5, 6]");
  EXPECT_REFUSED(avg_pool2d(image_, {.stride = {1, -1}}), "avg_pool2d: ", "stride -1");
  EXPECT_REFUSED(resize(image_, {3, 0}), "resize: ", "3 by 0");
  EXPECT_REFUSED(resize(image_, INT32_MAX), "resize: ", "too large");
  EXPECT_REFUSED(upsample_nearest(image_, 0), "upsample_nearest: ", "factor is 0");
  EXPECT_REFUSED(upsample_nearest(image_, INT32_MAX), "upsample_nearest: ", "too large");
}

TEST_F(OpErrors, Into) {
  const Shape shape = {1, 8, 10, 6};
  EXPECT_REFUSED(upsample_nearest(image_, 2, zeros({1, 8, 10, 5})), "`into`", "[1, 8, 10, 5]", "[1, 8, 10, 6]");
  EXPECT_REFUSED(upsample_nearest(image_, 2, zeros(shape, DType::kFloat16)), "`into`", "float16", "float32");
  EXPECT_REFUSED(upsample_nearest(image_, 2, permute(zeros({1, 6, 8, 10}), {0, 2, 3, 1})), "`into`", "strides");
  EXPECT_REFUSED(upsample_nearest(image_, 2, to(zeros(shape), test::test_device())), "/device:TEST:0", "/device:CPU:0");
}

TEST_F(OpErrors, Vision) {
  const DetectionLevel level = {zeros({1, 4, 5, 64}), image_, 8};
  const BoxLabels labels = {zeros({3, 4}), zeros({3}, DType::kInt32), zeros({2}, DType::kInt32)};
  EXPECT_NO_THROW(detection_loss({level}, labels));
  const DetectionLevel followed = {zeros({1, 4, 5, 64}).set_requires_grad(), image_, 8};
  EXPECT_REFUSED(detection_loss({followed, followed}, labels), "detection_loss: ", "two of the levels");
  EXPECT_REFUSED(detection_loss({level}, labels, {}, {.top_k = 11}), "detection_loss: ", "top_k is 11");
  EXPECT_REFUSED(detection_loss({}, labels), "detection_loss: ", "0 levels", "1 to 8");
  EXPECT_REFUSED(detection_loss(std::vector(9, level), labels), "detection_loss: ", "9 levels");
  EXPECT_REFUSED(detection_loss({level}, {matrix_, labels.classes, labels.offsets}), "boxes", "[2, 3]", "[2, 4]");
  EXPECT_REFUSED(detection_loss({level}, {labels.boxes, zeros({3}), labels.offsets}), "classes", "float32", "int32");
  EXPECT_REFUSED(detection_loss({level}, {labels.boxes, labels.classes, labels.classes}), "offsets", "[3]", "[2]");
  EXPECT_REFUSED(decode_detections({{image_, image_, 8}}), "decode_detections: ", "[1, 4, 5, 6]", "[1, 4, 5, 64]");
  EXPECT_REFUSED(decode_detections({{level.box_logits, image_, 0}}), "decode_detections: ", "stride 0");
  EXPECT_REFUSED(decode_detections({level, {level.box_logits, zeros({1, 4, 5, 7}), 16}}), "[1, 4, 5, 7]");
}

TEST_F(OpErrors, Multibox) {
  const BoxLabels labels = {zeros({3, 4}), zeros({3}, DType::kInt32), zeros({2}, DType::kInt32)};
  const auto output = [](int64_t logits, const std::vector<AnchorShape>& shapes) {
    return MultiboxOutput{40, 50, {{zeros({1, 4, 5, 8}), zeros({1, 4, 5, logits}), shapes}}};
  };
  EXPECT_NO_THROW(multibox_loss(output(6, {{9, 9}, {5, 20}}), labels));
  EXPECT_REFUSED(multibox_loss({40, 50}, labels), "multibox_loss: ", "0 levels");
  EXPECT_REFUSED(multibox_loss(output(6, {}), labels), "0 anchor shapes", "1 to 8");
  EXPECT_REFUSED(multibox_loss(output(6, {{9, 9}}), labels), "offsets", "[1, 4, 5, 8]", "[1, 4, 5, 4]");
  EXPECT_REFUSED(decode_multibox(output(7, {{9, 9}, {5, 20}})), "decode_multibox: ", "[1, 4, 5, 7]", "[1, 4, 5, 6]");
  EXPECT_REFUSED(decode_multibox(output(2, {{9, 9}, {5, 20}})), "the background and at least one class");
  EXPECT_REFUSED(decode_multibox(output(6, {{9, 9}, {0, 20}})), "width 0");
}

TEST_F(OpErrors, Update) {
  const auto flat = [](int64_t rows) { return zeros({rows, kFlatRow}); };
  const FlatStatistics statistics = {flat(1), flat(1), flat(1)};
  const Tensor state = make_update_state();
  EXPECT_REFUSED(apply_update(UpdateRule::kSgd, make_update_settings(), {flat(2), flat(3), flat(2)}, statistics, state),
                 "apply_update: ", "[3, 64]", "[2, 64]");
  EXPECT_REFUSED(
      apply_update(UpdateRule::kAdamW, make_update_settings(), {flat(2), flat(2), flat(2)}, statistics, state),
      "apply_update: ", "undefined");
  EXPECT_REFUSED(
      apply_update(UpdateRule::kSgd, make_update_settings(), {flat(2), flat(2), flat(2)}, statistics, matrix_),
      "apply_update: ", "state", "[2, 3]");
}

}  // namespace
}  // namespace berth
