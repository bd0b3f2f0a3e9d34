// With one channel in each group there is nothing to broadcast, so lanes run along the channels.
#include <algorithm>

#include "kernels/cpu/conv/correlation.h"
#include "kernels/cpu/conv/weight_gradient.h"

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

// An input pixel, and the weights that it meets. Both are offsets in elements.
struct Tap {
  int64_t input;
  int64_t weights;
};

// Adjacent outputs of one phase of a row, which have the same taps inside the image.
struct Stretch {
  int first = 0;
  int count = 0;
  const Tap* taps = nullptr;  // Those of the first output.
  const Tap* end = nullptr;
  int64_t input_step = 0;  // From one output to the next.
};

// Calls visit(stretch) for all of one phase of an output row. `taps` has room for the kernel's.
template <class Visit>
void for_stretches(const CorrelationAxis& y, int out_y, const CorrelationAxis& x, const Phase& along_x, int64_t pitch,
                   int64_t channels, Tap* taps, const Visit& visit) {
  const Phase& along_y = y.phases[out_y % y.out_stride];
  const TapRange rows(y, along_y, out_y / y.out_stride);
  const int last_origin = x.in - 1 - (along_x.taps - 1) * x.tap_step;
  for (int output = 0; output < along_x.outputs;) {
    const TapRange cols(x, along_x, output);
    Tap* end = taps;
    for (int i = rows.begin; i < rows.end; ++i) {
      const int64_t pixel = int64_t{rows.origin + i * y.tap_step} * x.in + cols.origin;
      const int64_t tap = int64_t{along_y.first_weight + i * y.weight_step} * x.kernel + along_x.first_weight;
      for (int j = cols.begin; j < cols.end; ++j) {
        *end++ = {(pixel + j * x.tap_step) * pitch, (tap + j * x.weight_step) * channels};
      }
    }
    const bool whole = cols.origin >= 0 && cols.origin <= last_origin;
    const int count = whole ? std::min((last_origin - cols.origin) / x.in_stride + 1, along_x.outputs - output) : 1;
    visit(Stretch{output, count, taps, end, x.in_stride * pitch});
    output += count;
  }
}

template <class Lane, int kCount>
struct Tile {
  using L = Lane;
  static constexpr int kPixels = kCount;
};

// Calls step(tile, pixel, channel) over a stretch. The pixels of a tile share each load of a weight.
template <class Step>
BERTH_KERNEL void for_tiles(int pixels, int64_t channels, const Step& step) {
  const auto across = [&]<int kPixels>(Tile<Packet, kPixels> narrow, int pixel) BERTH_INLINE {
    int64_t channel = 0;
    for (; channel + 2 * Packet::kWidth <= channels; channel += 2 * Packet::kWidth) {
      step(Tile<Packets<2>, kPixels>(), pixel, channel);
    }
    if (channel + Packet::kWidth <= channels) {
      step(narrow, pixel, channel);
      channel += Packet::kWidth;
    }
    for (; channel < channels; ++channel) step(Tile<Single, kPixels>(), pixel, channel);
  };
  int pixel = 0;
  for (; pixel + 4 <= pixels; pixel += 4) across(Tile<Packet, 4>(), pixel);
  for (; pixel < pixels; ++pixel) across(Tile<Packet, 1>(), pixel);
}

// `out` has a row for each output of the stretch.
void correlate_stretch(const Stretch stretch, void* image, const float* weights, const float* bias, int64_t channels,
                       const Matrix out, bool accumulate) {
  specialize(out.buffer.dtype, [&](DType dtype) BERTH_INLINE {
    for_tiles(stretch.count, channels, [&]<class T>(T /*tile*/, int pixel, int64_t channel) BERTH_INLINE {
      using L = typename T::L;
      const Matrix in{advance({image, dtype}, pixel * stretch.input_step + channel), stretch.input_step};
      L sums[T::kPixels];
      BERTH_UNROLL for (L& sum : sums) sum = bias != nullptr ? load<L>(bias, channel) : L(0.0F);
      for (const Tap* tap = stretch.taps; tap != stretch.end; ++tap) {
        const L weight = load<L>(weights, tap->weights + channel);
        BERTH_UNROLL for (int i = 0; i < T::kPixels; ++i) sums[i] = sums[i] + weight * load<L>(in, i, tap->input);
      }
      BERTH_UNROLL for (int i = 0; i < T::kPixels; ++i) {
        store(Matrix{{out.buffer.data, dtype}, out.pitch}, pixel + i, channel, sums[i], accumulate);
      }
    });
  });
}

// `dy` has a row for each output of the stretch.
void add_weight_gradient(const Stretch stretch, void* image, const Matrix dy, int64_t channels, float* sums) {
  specialize(dy.buffer.dtype, [&](DType dtype) BERTH_INLINE {
    for_tiles(stretch.count, channels, [&]<class T>(T /*tile*/, int pixel, int64_t channel) BERTH_INLINE {
      using L = typename T::L;
      const Matrix in{advance({image, dtype}, pixel * stretch.input_step + channel), stretch.input_step};
      L gradients[T::kPixels];
      BERTH_UNROLL for (int i = 0; i < T::kPixels; ++i) {
        gradients[i] = load<L>(Matrix{{dy.buffer.data, dtype}, dy.pitch}, pixel + i, channel);
      }
      for (const Tap* tap = stretch.taps; tap != stretch.end; ++tap) {
        L sum = load<L>(sums, tap->weights + channel);
        BERTH_UNROLL for (int i = 0; i < T::kPixels; ++i) sum = sum + gradients[i] * load<L>(in, i, tap->input);
        store(sums, tap->weights + channel, sum);
      }
    });
  });
}

}  // namespace

void correlate_depthwise(const Correlation& c, Scratch& scratch) {
  const int64_t channels = c.groups;
  const int64_t taps = int64_t{c.y.kernel} * c.x.kernel;
  auto* weights = c.fusion.take_packed(taps * channels, scratch);
  const auto tap_lists = scratch.take_per_thread<Tap>(taps);
  const int64_t lines = int64_t{c.batch} * c.y.out;
  Epilogue* const epilogue = c.fusion.epilogue;
  if (epilogue != nullptr) epilogue->reserve(lines, scratch);
  if (scratch.measuring()) return;

  if (c.fusion.must_pack()) transpose({c.weights, taps}, channels, taps, weights, channels);
  // Adjacent rows read the same inputs, so one thread takes several.
  const int64_t tasks =
      std::min<int64_t>(lines, std::min(divide_up(lines * c.x.out * channels, 8192), 16L * num_threads()));
  parallel_for(tasks, [&](int64_t task, int thread) {
    for (int64_t line = task * lines / tasks; line < (task + 1) * lines / tasks; ++line) {
      void* image = advance(c.in.buffer, line / c.y.out * c.y.in * c.x.in * c.in.pitch).data;
      for (const Phase& along_x : c.x.phases) {
        for_stretches(c.y, static_cast<int>(line % c.y.out), c.x, along_x, c.in.pitch, channels, tap_lists[thread],
                      [&](const Stretch& stretch) {
                        const int64_t pixel = line * c.x.out + along_x.first_out + stretch.first * c.x.out_stride;
                        const Matrix out{advance(c.out.buffer, pixel * c.out.pitch), c.x.out_stride * c.out.pitch};
                        correlate_stretch(stretch, image, weights, c.bias, channels, out, c.accumulate);
                      });
      }
      if (epilogue != nullptr) epilogue->take(line, {line * c.x.out, c.x.out, 0, channels});
    }
  });
}

void weight_gradient_depthwise(const ConvWeightGradient& kernel, Scratch& scratch) {
  const auto y = CorrelationAxis::forward(kernel.shape.y);
  const auto x = CorrelationAxis::forward(kernel.shape.x);
  const int64_t channels = kernel.shape.groups;
  const int64_t taps = int64_t{y.kernel} * x.kernel;
  const int64_t lines = int64_t{kernel.shape.batch} * y.out;
  const int64_t shares =
      std::min(lines, std::clamp<int64_t>(lines * x.out / 256 / num_threads(), 1, 8) * num_threads());
  const int64_t share_size = round_up(taps * channels, 16);
  auto* all_sums = scratch.take<float>(shares * share_size);
  const auto tap_lists = scratch.take_per_thread<Tap>(taps);
  if (scratch.measuring()) return;

  parallel_for(shares, [&](int64_t share, int thread) {
    float* sums = all_sums + share * share_size;
    std::fill_n(sums, share_size, 0.0F);
    for (int64_t line = share * lines / shares; line < (share + 1) * lines / shares; ++line) {
      void* image = advance(kernel.x.buffer, line / y.out * y.in * x.in * kernel.x.pitch).data;
      for_stretches(y, static_cast<int>(line % y.out), x, x.phases[0], kernel.x.pitch, channels, tap_lists[thread],
                    [&](const Stretch& stretch) {
                      const Buffer dy = advance(kernel.dy.buffer, (line * x.out + stretch.first) * kernel.dy.pitch);
                      add_weight_gradient(stretch, image, {dy, kernel.dy.pitch}, channels, sums);
                    });
    }
  });
  for (int64_t share = 1; share < shares; ++share) add_to(all_sums, all_sums + share * share_size, share_size);
  transpose({{all_sums}, channels}, taps, channels, kernel.dweights, taps, kernel.accumulate);
}

}  // namespace berth::kernels::cpu
