// With one channel in each group there is nothing to broadcast, so lanes run along the channels.
#include <algorithm>

#include "correlation.h"
#include "shared_kernels.h"
#include "weight_gradient.h"

namespace berth::kernels::cpu {
namespace {

// The taps that fall inside the image, and where the first of all taps would read.
struct TapRange {
  TapRange(const CorrelationAxis& axis, const Phase& phase, int output)
      : origin(phase.first_in + output * axis.in_stride), end(phase.taps) {
    while (begin < end && origin + begin * axis.tap_step < 0) ++begin;
    while (begin < end && origin + (end - 1) * axis.tap_step >= axis.in) --end;
  }

  int origin;
  int begin = 0;
  int end;
};

// Calls visit(input offset, tap) for each tap of an output pixel that falls inside the image.
template <class Visit>
BERTH_KERNEL void for_taps(const CorrelationAxis& y, const Phase& along_y, const TapRange& rows,
                           const CorrelationAxis& x, const Phase& along_x, const TapRange& cols, const Visit& visit) {
  for (int i = rows.begin; i < rows.end; ++i) {
    const int64_t pixel = int64_t{rows.origin + i * y.tap_step} * x.in + cols.origin;
    const int64_t tap = int64_t{along_y.first_weight + i * y.weight_step} * x.kernel + along_x.first_weight;
    for (int j = cols.begin; j < cols.end; ++j) visit(pixel + j * x.tap_step, tap + j * x.weight_step);
  }
}

}  // namespace

void correlate_depthwise(const Correlation& c, Scratch& scratch) {
  const int64_t channels = c.groups;
  const int64_t taps = int64_t{c.y.kernel} * c.x.kernel;
  auto* weights = scratch.take<float>(taps * channels);
  if (scratch.measuring()) return;

  transpose({c.weights, taps}, channels, taps, weights, channels);
  parallel_for(
      int64_t{c.batch} * c.y.out, [&](int64_t line, int /*thread*/) __attribute__((flatten)) {
        const Matrix in{advance(c.in.buffer, line / c.y.out * c.y.in * c.x.in * c.in.pitch), c.in.pitch};
        const int out_y = static_cast<int>(line % c.y.out);
        const Phase along_y = c.y.phases[out_y % c.y.out_stride];
        const TapRange rows(c.y, along_y, out_y / c.y.out_stride);
        for (const Phase along_x : c.x.phases) {
          for (int output = 0; output < along_x.outputs; ++output) {
            const TapRange cols(c.x, along_x, output);
            const int64_t out_pixel = line * c.x.out + along_x.first_out + output * c.x.out_stride;
            for_lanes(0, channels, [&]<class L>(L /*lane*/, int64_t channel) {
              L sum = c.bias != nullptr ? load<L>(c.bias, channel) : L(0.0F);
              for_taps(c.y, along_y, rows, c.x, along_x, cols, [&](int64_t pixel, int64_t tap) {
                sum = sum + load<L>(in, pixel, channel) * load<L>(weights, tap * channels + channel);
              });
              store(c.out, out_pixel, channel, sum, c.accumulate);
            });
          }
        }
      });
}

void weight_gradient_depthwise(const ConvWeightGradient& kernel, Scratch& scratch) {
  const auto y = CorrelationAxis::forward(kernel.shape.y);
  const auto x = CorrelationAxis::forward(kernel.shape.x);
  const int64_t channels = kernel.shape.groups;
  const int64_t taps = int64_t{y.kernel} * x.kernel;
  const int64_t lines = int64_t{kernel.shape.batch} * y.out;
  const int64_t shares = std::min<int64_t>(lines, 8 * num_threads());
  const int64_t share_size = round_up(taps * channels, 16);
  auto* all_sums = scratch.take<float>(shares * share_size);
  if (scratch.measuring()) return;

  parallel_for(
      shares, [&](int64_t share, int /*thread*/) __attribute__((flatten)) {
        float* sums = all_sums + share * share_size;
        std::fill_n(sums, taps * channels, 0.0F);
        for (int64_t line = share * lines / shares; line < (share + 1) * lines / shares; ++line) {
          const Matrix in{advance(kernel.x.buffer, line / y.out * y.in * x.in * kernel.x.pitch), kernel.x.pitch};
          const TapRange rows(y, y.phases[0], static_cast<int>(line % y.out));
          for (int output = 0; output < x.out; ++output) {
            const TapRange cols(x, x.phases[0], output);
            for_lanes(0, channels, [&]<class L>(L /*lane*/, int64_t channel) {
              const L dy = load<L>(kernel.dy, line * x.out + output, channel);
              for_taps(y, y.phases[0], rows, x, x.phases[0], cols, [&](int64_t pixel, int64_t tap) {
                const int64_t at = tap * channels + channel;
                store(sums, at, load<L>(sums, at) + dy * load<L>(in, pixel, channel));
              });
            });
          }
        }
      });
  for (int64_t share = 0; share < shares; ++share) {
    transpose({{all_sums + share * share_size}, channels}, taps, channels, kernel.dweights, taps,
              kernel.accumulate || share > 0);
  }
}

}  // namespace berth::kernels::cpu
