#include "kernels/cpu/conv/weight_gradient.h"

#include <algorithm>
#include <climits>

#include "kernels/cpu/conv/correlation.h"

namespace berth::kernels::cpu {
namespace {

// Some rows of outputs, in one image or in a pair of them.
struct Piece {
  Source image;
  Source dy;  // From row `top` on.
  int64_t top;
  int64_t rows;
  bool pairs;
};

// Fills every panel from [depth, cols].
void pack(const Source& from, const Panels& layout, float* packed) {
  if (layout.cols % Packet::kWidth != 0)
    std::fill(packed + layout.offset(layout.count() - 1), packed + layout.size(), 0.0F);
  // A few rows at a time, so that memory is read nearly in order.
  constexpr int64_t kRows = 32;
  for (int64_t row = 0; row < layout.depth; row += kRows) {
    for (int64_t panel = 0; panel < layout.count(); ++panel) {
      const int64_t col = layout.first_col(panel);
      const int64_t width = layout.width(panel);
      from.from(row, col).copy(std::min(kRows, layout.depth - row), std::min(width, layout.cols - col),
                               packed + layout.offset(panel, row), width);
    }
  }
}

// A 1x1 layer's images can be stacked, so that small ones do not make short sums. Two stacks are left to pair.
ConvShape with_images_joined(ConvShape shape) {
  const int stacks = shape.batch % 2 == 0 ? 2 : 1;
  if (int64_t{shape.batch} * shape.y.in > INT_MAX) return shape;
  shape.y.in = shape.y.out = shape.batch / stacks * shape.y.in;
  shape.batch = stacks;
  return shape;
}

}  // namespace

GradientShares::GradientShares(const ConvWeightGradient& kernel, int max_channels, int64_t pieces, Scratch& scratch)
    : kernel_(kernel),
      in_channels_(kernel.shape.in_channels / kernel.shape.groups),
      out_channels_(kernel.shape.out_channels / kernel.shape.groups),
      taps_(int64_t{kernel.shape.y.kernel} * kernel.shape.x.kernel),
      block_(std::min<int64_t>(in_channels_,
                               whole_packets(divide_up(in_channels_, divide_up(in_channels_, max_channels))))),
      blocks_(divide_up(in_channels_, block_)),
      pieces_(pieces) {
  // More shares than threads let the others make up for one that is interrupted, but each costs a pass over its sums.
  const int64_t per_thread = num_threads() == 1 ? 1 : std::clamp<int64_t>(pieces * blocks_ / 16 / num_threads(), 1, 8);
  const int64_t columns = blocks_ * kernel.shape.groups;
  splits_ = divide_up(per_thread * num_threads(), columns);
  if (columns < 4 * num_threads() && splits_ * columns % num_threads() != 0) ++splits_;
  splits_ = std::min(splits_, pieces);
  sums_ = scratch.take<float>(count() * size());
}

GradientShares::Share GradientShares::operator[](int64_t task) const {
  const int64_t columns = blocks_ * kernel_.shape.groups;
  const int64_t split = task / columns;
  const int first_channel = static_cast<int>(task % blocks_) * block_;
  return {.group = static_cast<int>(task % columns / blocks_),
          .first_channel = first_channel,
          .channels = std::min(block_, in_channels_ - first_channel),
          .first_piece = split * pieces_ / splits_,
          .end_piece = (split + 1) * pieces_ / splits_,
          .sums = sums_ + task * size()};
}

void GradientShares::finish() const {
  const int64_t columns = blocks_ * kernel_.shape.groups;
  constexpr int64_t kChannels = 32;
  const int64_t slices = divide_up(block_, kChannels);
  parallel_for(columns * taps_ * slices, [&](int64_t task, int /*thread*/) {
    const Share share = (*this)[task / slices / taps_];
    const int64_t tap = task / slices % taps_;
    const int64_t first = task % slices * kChannels;
    const int64_t channels = std::min(kChannels, share.channels - first);
    if (channels <= 0) return;
    float* total = share.sums + (tap * share.channels + first) * pitch();
    for (int64_t split = 1; split < splits_; ++split) {
      add_to(total, total + split * columns * size(), channels * pitch());
    }
    float* to = kernel_.dweights + (share.group * out_channels_ * taps_ + tap) * in_channels_ + share.first_channel;
    transpose({{total}, pitch()}, channels, out_channels_, to + first, taps_ * in_channels_, kernel_.accumulate);
  });
}

void weight_gradient_directly(const ConvWeightGradient& kernel, const ComputedOperands& computed, Scratch& scratch) {
  const ConvShape shape = kernel.shape.is_pointwise() ? with_images_joined(kernel.shape) : kernel.shape;
  const auto y = CorrelationAxis::forward(shape.y);
  const auto x = CorrelationAxis::forward(shape.x);
  const int in_channels = shape.in_channels / shape.groups;
  const int out_channels = shape.out_channels / shape.groups;
  const int64_t taps = int64_t{y.kernel} * x.kernel;
  // A panel of dy for this many pixels stays in the first-level cache.
  const int64_t band_rows = divide_up(y.out, divide_up(y.out, std::max(1, 200 / x.out)));
  const int64_t bands = divide_up(y.out, band_rows);
  const int64_t patch_width = x.inputs_for(x.out);

  // In bfloat16, a word pairs the same pixel of two images.
  const int64_t together = kernel.x.buffer.dtype == DType::kBFloat16 ? 2 : 1;

  const GradientShares shares(kernel, taps == 1 ? 192 : 48, divide_up(shape.batch, together) * bands, scratch);
  const auto patches = scratch.take_per_thread<float>(y.inputs_for(band_rows) * patch_width * shares.block());
  const auto packed = scratch.take_per_thread<float>(band_rows * x.out * shares.pitch());
  const auto patch_rows = scratch.take_per_thread<int64_t>(taps * shares.block());
  const auto run_starts = scratch.take_per_thread<int64_t>(band_rows);
  auto* sum_rows = scratch.take<int64_t>(taps * shares.block());
  if (scratch.measuring()) return;

  fill_multiples(sum_rows, taps * shares.block(), shares.pitch());
  parallel_for(shares.count(), [&](int64_t task, int thread) {
    const auto share = shares[task];
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t pixel = tap / x.kernel * y.tap_step * patch_width + tap % x.kernel * x.tap_step;
      for (int i = 0; i < share.channels; ++i)
        patch_rows[thread][tap * share.channels + i] = pixel * share.channels + i;
    }
    fill_multiples(run_starts[thread], band_rows, y.in_stride * patch_width * share.channels);
    const bool one_run = y.in_stride * patch_width == int64_t{x.out} * x.in_stride;

    const auto piece_of = [&](int64_t number) {
      const int64_t image = number / bands * together;
      const bool pairs = together == 2 && image + 1 < shape.batch;
      const auto source = [&](const Matrix& images, const ComputedMatrix* instead, int64_t pixels) {
        return Source{{images.buffer, images.pitch, pairs ? pixels * images.pitch : 0}, instead}.from(image * pixels,
                                                                                                      0);
      };
      const int64_t top = number % bands * band_rows;
      return Piece{
          source(kernel.x, computed.x, int64_t{y.in} * x.in).from(0, share.group * in_channels + share.first_channel),
          source(kernel.dy, computed.dy, int64_t{y.out} * x.out).from(top * x.out, share.group * out_channels), top,
          std::min(band_rows, y.out - top), pairs};
    };

    for (int64_t piece = share.first_piece; piece < share.end_piece; ++piece) {
      const auto [image, dy, top, rows, pairs] = piece_of(piece);
      copy_patch(image, share.channels, y, x, top, rows, x.out, patches[thread]);
      const Panels panels{rows * x.out, out_channels};
      pack(dy, panels, packed[thread]);
      Prefetcher prefetcher(taps * share.channels * panels.size());
      if (piece + 1 < share.end_piece) {
        const Piece next = piece_of(piece + 1);
        prefetch_patch(next.image, share.channels, y, x, next.top, next.rows, prefetcher);
        next.dy.prefetch(next.rows * x.out, out_channels, prefetcher);
      }
      multiply({.rows = taps * share.channels,
                .left = patches[thread],
                .left_rows = patch_rows[thread],
                .left_step = int64_t{x.in_stride} * share.channels,
                .runs = one_run ? 1 : rows,
                .run_starts = run_starts[thread],
                .run_length = one_run ? panels.depth : x.out,
                .right = packed[thread],
                .panels = {panels.depth, shares.pitch()},
                .out = {share.sums},
                .out_rows = sum_rows,
                .accumulate = piece > share.first_piece,
                .pairs = pairs,
                .prefetcher = &prefetcher});
    }
  });
  shares.finish();
}

}  // namespace berth::kernels::cpu
