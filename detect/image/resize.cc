#include "detect/image/resize.h"

#include <cmath>
#include <cstring>
#include <memory>

#include "berth/host/error.h"
#include "berth/host/thread_pool.h"
#include "detect/image/vectorized.h"

namespace berth::detect {
namespace {

// Along one axis, output i is the sum over t < taps of weights[i * taps + t] * input[first[i] + t].
struct Filter {
  // Each output is the mean of a window over the input's pixels. A window of one pixel is linear interpolation.
  Filter(int from, int to) : first(to) {
    const double step = static_cast<double>(from) / to;
    const double window = std::max(step, 1.0);
    taps = std::min(from, from % to == 0 ? from / to : static_cast<int>(std::ceil(window)) + 1);
    weights.reserve(int64_t{to} * taps);
    for (int i = 0; i < to; ++i) {
      const double begin = std::clamp((i + 0.5) * step - window / 2, 0.0, from - window);
      first[i] = std::min(static_cast<int>(begin), from - taps);
      for (int pixel = first[i]; pixel < first[i] + taps; ++pixel) {
        const double covered = std::min(pixel + 1.0, begin + window) - std::max<double>(pixel, begin);
        weights.push_back(static_cast<float>(std::max(covered, 0.0) / window));
      }
    }
  }

  int taps;
  std::vector<int> first;
  std::vector<float> weights;
};

// A pixel and the next one's red, which is carried along and then overwritten. Rows have one spare float for it.
using Pixel = float __attribute__((vector_size(16)));

// The common numbers of taps are constants, so that their loop unrolls. Zero stands for any.
template <int kTaps>
[[gnu::always_inline]] inline void blend_columns(const Filter& columns, const float* __restrict blended,
                                                 float* __restrict narrowed) {
  const int taps = kTaps != 0 ? kTaps : columns.taps;
  const float* weight = columns.weights.data();
  for (const int first : columns.first) {
    const float* in = blended + first * 3;
    Pixel sum = {};
    for (int t = 0; t < taps; ++t, in += 3) {
      Pixel pixel;
      std::memcpy(&pixel, in, sizeof(pixel));
      sum += *weight++ * pixel;
    }
    std::memcpy(narrowed, &sum, sizeof(sum));
    narrowed += 3;
  }
}

// Adds kTaps of the image's rows, from `first` on, to `blended`, or with kStarts to zero.
template <int kTaps, bool kStarts = true>
[[gnu::always_inline]] inline void blend_rows(const ImageView& image, int first, const float* weights,
                                              float* __restrict blended) {
  const uint8_t* in[kTaps];
  for (int t = 0; t < kTaps; ++t) in[t] = image.row(first + t);
  for (int i = 0, values = image.size.width * 3; i < values; ++i) {
    float sum = kStarts ? 0 : blended[i];
    for (int t = 0; t < kTaps; ++t) sum += weights[t] * in[t][i];
    blended[i] = sum;
  }
}

BERTH_VECTORIZED void resize_row(const ImageView& image, const Filter& rows, const Filter& columns, int y,
                                 float* __restrict blended, float* __restrict narrowed, uint8_t* __restrict out) {
  const float* weights = rows.weights.data() + y * rows.taps;
  const int first = rows.first[y];
  const int together = std::min(rows.taps, 3);
  if (together == 1) blend_rows<1>(image, first, weights, blended);
  if (together == 2) blend_rows<2>(image, first, weights, blended);
  if (together == 3) blend_rows<3>(image, first, weights, blended);
  for (int t = together; t < rows.taps; ++t) {
    if (weights[t] != 0) blend_rows<1, false>(image, first + t, weights + t, blended);
  }

  if (columns.taps == 2) blend_columns<2>(columns, blended, narrowed);
  if (columns.taps == 3) blend_columns<3>(columns, blended, narrowed);
  if (columns.taps == 4) blend_columns<4>(columns, blended, narrowed);
  if (columns.taps < 2 || columns.taps > 4) blend_columns<0>(columns, blended, narrowed);
  const int results = static_cast<int>(columns.first.size()) * 3;
  for (int i = 0; i < results; ++i) out[i] = round_to_byte(narrowed[i]);
}

BERTH_VECTORIZED void swap_red_and_blue(uint8_t* pixels, int width) {
  for (int x = 0; x < width; ++x) {
    const uint8_t first = pixels[3 * x];
    const uint8_t green = pixels[3 * x + 1];
    pixels[3 * x] = pixels[3 * x + 2];
    pixels[3 * x + 1] = green;  // With no gap among the stores, the loop vectorises.
    pixels[3 * x + 2] = first;
  }
}

}  // namespace

void resize_into(const ImageView& image, ImageSize size, uint8_t* out, int64_t pitch) {
  // Calls write(y, row, thread) for each row.
  const auto fill_rows = [&](const auto& write) {
    const int64_t bands = std::min(size.height, 4 * num_threads());
    parallel_for(bands, [&](int64_t band, int thread) {
      for (auto y = static_cast<int>(band * size.height / bands); y < (band + 1) * size.height / bands; ++y) {
        write(y, out + y * pitch, thread);
        if (image.order == ChannelOrder::kBgr) swap_red_and_blue(out + y * pitch, size.width);
      }
    });
  };
  if (size == image.size) {
    return fill_rows([&](int y, uint8_t* row, int /*thread*/) { std::copy_n(image.row(y), 3 * size.width, row); });
  }
  const Filter rows(image.size.height, size.height);
  const Filter columns(image.size.width, size.width);
  // Whole cache lines, so that vectors are aligned alike and the threads' rows stay apart.
  const auto padded = [](int64_t pixels) { return (3 * pixels / 16 + 2) * 16; };
  const int64_t per_thread = padded(image.size.width) + padded(size.width);
  std::vector<float> buffers(per_thread * num_threads() + 16);
  void* start = buffers.data();
  size_t bytes = buffers.size() * sizeof(float);
  auto* const aligned = static_cast<float*>(std::align(64, 0, start, bytes));
  fill_rows([&](int y, uint8_t* row, int thread) {
    float* blended = aligned + thread * per_thread;
    resize_row(image, rows, columns, y, blended, blended + padded(image.size.width), row);
  });
}

void letterbox_into(const ImageView& image, const Letterbox& placement, uint8_t* canvas) {
  const int64_t pitch = int64_t{3} * placement.canvas.width;
  uint8_t* const corner = canvas + placement.top() * pitch + int64_t{3} * placement.left();
  uint8_t* grey = canvas;
  for (int y = 0; y < placement.scaled.height; ++y) {
    std::fill(grey, corner + y * pitch, kPaddingGrey);
    grey = corner + y * pitch + int64_t{3} * placement.scaled.width;
  }
  std::fill(grey, canvas + placement.canvas.height * pitch, kPaddingGrey);
  resize_into(image, placement.scaled, corner, pitch);
}

Image resize(const Image& image, ImageSize size) {
  if (image.bytes().empty()) throw InvalidArgument("resize: the image is empty");
  Image resized(size);
  const SerialScope alone;  // Loaders call this on their own threads, beside a training step.
  resize_into(image.view(), size, resized.at(0, 0), int64_t{3} * size.width);
  return resized;
}

}  // namespace berth::detect
