// Layer, RMS and group norm: y = (x - mean) * inverse_deviation * gamma + beta. Gamma and beta are optional.
#pragma once

#include "kernels/shared/kernel.h"
#include "kernels/shared/rows.h"

namespace berth::kernels {

struct ScaleAndShift {
  const float* gamma = nullptr;
  const float* beta = nullptr;

  template <class L>
  BERTH_KERNEL L scaled(L value, int64_t col) const {
    return gamma != nullptr ? value * load<L>(gamma, col) : value;
  }
  template <class L>
  BERTH_KERNEL L applied(L normal, int64_t col) const {
    return beta != nullptr ? scaled(normal, col) + load<L>(beta, col) : scaled(normal, col);
  }
};

// `offset` and `slope` are the means of dnormal and of dnormal * normal over all that was normalised together.
template <class L>
BERTH_KERNEL L through_normalization(L dnormal, L normal, L offset, L slope, L inverse_deviation) {
  return (dnormal - offset - normal * slope) * inverse_deviation;
}

struct LayerNormOperands {
  Matrix x;
  ScaleAndShift affine;
  float* statistics = nullptr;  // [rows, 2]: the mean and the inverse deviation.
  bool centers = true;          // Otherwise the mean counts as zero, as in an RMS norm.
};

// The statistics are optional here.
struct LayerNorm : RowKernel {
  LayerNormOperands in;
  float epsilon = 0;
  Matrix y;
  // Optional. Then it normalises in.x + addend, and also writes that to the float32 `sum`.
  Matrix addend;
  Matrix sum;

  std::array<Matrix, 2> fetched() const { return {in.x, addend}; }

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const bool adds = addend.buffer.data != nullptr;
    const auto x = row_of(group, in.x, row);
    const auto added = row_of(group, addend, row, adds);
    const auto value =
        kept(group, [&](auto lane, auto col) { return adds ? x(lane, col) + added(lane, col) : x(lane, col); });
    if (adds) group.for_each(cols, [&](auto lane, auto col) { store(sum, row, col, value(lane, col)); });

    const auto count = static_cast<float>(cols);
    const float mean = in.centers ? sum_over(group, cols, value) / count : 0;
    const float squares = sum_over(group, cols, [&]<class L>(L lane, auto col) {
      const L centered = value(lane, col) - L(mean);
      return centered * centered;
    });
    const float inverse = 1 / sqrt(squares / count + epsilon);
    group.for_each(cols, [&]<class L>(L lane, auto col) {
      store(y, row, col, in.affine.applied((value(lane, col) - L(mean)) * L(inverse), col));
    });
    if (!group.leads() || in.statistics == nullptr) return;
    in.statistics[2 * row] = mean;
    in.statistics[2 * row + 1] = inverse;
  }
};

// `dgamma` and `dbeta` are optional.
struct LayerNormParameterGradient : ReduceKernel {
  static constexpr int kSums = 2;
  LayerNormOperands in;
  Matrix dy;
  Matrix dgamma;
  Matrix dbeta;
  bool accumulate_gamma = false;
  bool accumulate_beta = false;

  template <class L>
  BERTH_KERNEL void terms(int64_t row, int64_t col, L (&result)[kSums]) const {
    result[0] = load<L>(dy, row, col);
    result[1] = result[0] * ((load<L>(in.x, row, col) - L(in.statistics[2 * row])) * L(in.statistics[2 * row + 1]));
  }
  BERTH_KERNEL void finish(int64_t col, const float (&sums)[kSums]) const {
    if (dbeta.buffer.data != nullptr) store(dbeta, 0, col, sums[0], accumulate_beta);
    if (dgamma.buffer.data != nullptr) store(dgamma, 0, col, sums[1], accumulate_gamma);
  }
};

// `dx` may be `dy` itself.
struct LayerNormDataGradient : RowKernel {
  LayerNormOperands in;
  Matrix dy;
  Matrix dx;
  bool accumulate = false;

  std::array<Matrix, 2> fetched() const { return {in.x, dy}; }

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const auto x = row_of(group, in.x, row);
    const auto gradient = row_of(group, dy, row);
    const float mean = in.statistics[2 * row];
    const float inverse = in.statistics[2 * row + 1];
    const auto normal = kept(group, [&]<class L>(L lane, auto col) { return (x(lane, col) - L(mean)) * L(inverse); });
    const auto dnormal = kept(group, [&](auto lane, auto col) { return in.affine.scaled(gradient(lane, col), col); });
    const auto product = [&](auto lane, auto col) { return dnormal(lane, col) * normal(lane, col); };
    const float offset = in.centers ? sum_over(group, cols, dnormal) / static_cast<float>(cols) : 0;
    const float slope = sum_over(group, cols, product) / static_cast<float>(cols);
    group.for_each(cols, [&]<class L>(L lane, auto col) {
      const L value = through_normalization(dnormal(lane, col), normal(lane, col), L(offset), L(slope), L(inverse));
      store(dx, row, col, value, accumulate);
    });
  }
};

// Group norm works on [images * pixels, channels]. Its tables are float32 [images, 2, channels].
struct Groups {
  int64_t pixels = 0;  // In one image.
  int64_t channels = 0;
  int64_t size = 0;  // The channels in one group.

  // Where a group starts in the first of a table's two rows. Groups are numbered through the whole batch.
  BERTH_KERNEL int64_t entry(int64_t group) const { return group * size + group * size / channels * channels; }
  BERTH_KERNEL float elements() const { return static_cast<float>(pixels * size); }
};

// For each piece of each image, the sums of w and of w * (x - centre), where w is `dy` if that is given and otherwise
// x - centre. `centres` has a row for each image. `sums` is [images, pieces, 2, channels].
struct GroupSums : MapKernel {
  int64_t pixels = 0;
  int64_t piece_length = 0;
  int64_t pieces = 0;
  Matrix x;
  Matrix dy;
  Matrix centres;
  float* sums = nullptr;

  BERTH_KERNEL bool repeatable() const { return true; }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const int64_t image = row / pieces;
    const int64_t first = image * pixels + row % pieces * piece_length;
    const L centre = load<L>(centres, image, col);
    L total(0.0F);
    L moment(0.0F);
    for (int64_t pixel = first; pixel < first + piece_length && pixel < (image + 1) * pixels; ++pixel) {
      const L centered = load<L>(x, pixel, col) - centre;
      const L weight = dy.buffer.data != nullptr ? load<L>(dy, pixel, col) : centered;
      total = total + weight;
      moment = moment + weight * centered;
    }
    store(sums, 2 * row * cols + col, total);
    store(sums, (2 * row + 1) * cols + col, moment);
  }
};

// Turns a table of GroupSums around `centres` into each channel's mean and inverse deviation. An index is a group.
struct GroupStatistics : IndexedKernel {
  Groups groups;
  Matrix centres;
  float epsilon = 0;
  float* table = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t group) const {
    float* const first = table + groups.entry(group);
    float* const second = first + groups.channels;
    const auto centre = [&](int64_t i) {
      return double{
          load<float>(centres, group * groups.size / groups.channels, group * groups.size % groups.channels + i)};
    };
    const auto pixels = static_cast<double>(groups.pixels);
    double mean = 0;
    for (int64_t i = 0; i < groups.size; ++i) mean += first[i] + pixels * centre(i);
    mean /= pixels * static_cast<double>(groups.size);
    double squares = 0;
    for (int64_t i = 0; i < groups.size; ++i) {
      const double shift = centre(i) - mean;
      squares += second[i] + shift * (2 * first[i] + pixels * shift);
    }
    const float inverse = 1 / sqrt(max(static_cast<float>(squares) / groups.elements(), 0.0F) + epsilon);
    for (int64_t i = 0; i < groups.size; ++i) {
      first[i] = static_cast<float>(mean);
      second[i] = inverse;
    }
  }
};

// Turns a table of GroupSums of dy into the terms of beta's and gamma's gradients, and fills `corrections` with each
// channel's offset and slope. An index is a group.
struct GroupCorrections : IndexedKernel {
  Groups groups;
  ScaleAndShift affine;
  const float* statistics = nullptr;
  float* table = nullptr;
  float* corrections = nullptr;

  template <class L>
  BERTH_KERNEL void run(int64_t group) const {
    for (int64_t part = 0; part < 2; ++part) {
      const int64_t at = groups.entry(group) + part * groups.channels;
      float total = 0;
      for (int64_t i = 0; i < groups.size; ++i) {
        if (part == 1) table[at + i] *= statistics[at + i];
        total += affine.scaled(table[at + i], group * groups.size % groups.channels + i);
      }
      for (int64_t i = 0; i < groups.size; ++i) corrections[at + i] = total / groups.elements();
    }
  }
};

// Writes y, or with `dy` and `corrections` the gradient of x. `out` may be `dy` itself.
struct GroupNormApply : MapKernel {
  int64_t pixels = 0;
  Matrix x;
  ScaleAndShift affine;
  const float* statistics = nullptr;
  Matrix out;
  Matrix dy;
  const float* corrections = nullptr;
  bool accumulate = false;

  struct Place {
    int64_t row;
    int64_t entry;
  };
  BERTH_KERNEL bool repeatable() const { return !accumulate && out.buffer.data != dy.buffer.data; }
  BERTH_KERNEL Place locate(int64_t row) const { return {row, row / pixels * 2 * cols}; }

  template <class L>
  BERTH_KERNEL void map(const Place& place, int64_t col) const {
    const int64_t at = place.entry + col;
    const L inverse = load<L>(statistics, at + cols);
    const L normal = (load<L>(x, place.row, col) - load<L>(statistics, at)) * inverse;
    const L value = corrections == nullptr
                        ? affine.applied(normal, col)
                        : through_normalization(affine.scaled(load<L>(dy, place.row, col), col), normal,
                                                load<L>(corrections, at), load<L>(corrections, at + cols), inverse);
    store(out, place.row, col, value, accumulate);
  }
};

BERTH_KERNEL_FAMILY(NormalizationKernels, LayerNorm, LayerNormParameterGradient, LayerNormDataGradient, GroupSums,
                    GroupStatistics, GroupCorrections, GroupNormApply);

}  // namespace berth::kernels
