#include "detect/image/resize.h"

#include <cmath>
#include <cstring>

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

BERTH_VECTORIZED void resize_row(const ImageView& image, const Filter& rows, const Filter& columns, int y,
                                 float* __restrict blended, float* __restrict narrowed, uint8_t* __restrict out) {
  const int values = image.size.width * 3;
  const float* weights = rows.weights.data() + y * rows.taps;
  const uint8_t* top = image.row(rows.first[y]);
  for (int i = 0; i < values; ++i) blended[i] = weights[0] * top[i];
  for (int t = 1; t < rows.taps; ++t) {
    const float weight = weights[t];
    const uint8_t* in = image.row(rows.first[y] + t);
    if (weight == 0) continue;
    for (int i = 0; i < values; ++i) blended[i] += weight * in[i];
  }

  switch (columns.taps) {
    case 2:
      blend_columns<2>(columns, blended, narrowed);
      break;
    case 3:
      blend_columns<3>(columns, blended, narrowed);
      break;
    case 4:
      blend_columns<4>(columns, blended, narrowed);
      break;
    default:
      blend_columns<0>(columns, blended, narrowed);
  }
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
  const Filter rows(image.size.height, size.height);
  const Filter columns(image.size.width, size.width);
  const int64_t blended_size = image.size.width * int64_t{3} + 1;
  // A cache line of floats keeps the threads' rows apart.
  const int64_t per_thread = blended_size + size.width * int64_t{3} + 16;
  std::vector<float> buffers(per_thread * num_threads());
  const int64_t bands = std::min(size.height, 4 * num_threads());
  parallel_for(bands, [&](int64_t band, int thread) {
    float* blended = buffers.data() + thread * per_thread;
    for (auto y = static_cast<int>(band * size.height / bands); y < (band + 1) * size.height / bands; ++y) {
      uint8_t* row = out + y * pitch;
      if (size == image.size) {
        std::memcpy(row, image.row(y), size_t{3} * size.width);
      } else {
        resize_row(image, rows, columns, y, blended, blended + blended_size, row);
      }
      if (image.order == ChannelOrder::kBgr) swap_red_and_blue(row, size.width);
    }
  });
}

Image resize(const Image& image, ImageSize size) {
  if (image.bytes().empty()) throw InvalidArgument("resize: the image is empty");
  Image resized(size);
  const SerialScope alone;  // Loaders call this on their own threads, beside a training step.
  resize_into(image.view(), size, resized.at(0, 0), int64_t{3} * size.width);
  return resized;
}

}  // namespace berth::detect
