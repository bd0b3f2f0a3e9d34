// Runs the three kinds of shared kernel. Tasks work on a copy of the kernel, which the compiler then knows that no
// store can change. How work is divided never depends on the number of threads, so neither do the results.
#pragma once

#include <algorithm>
#include <concepts>

#include "packet.h"
#include "scratch.h"

namespace berth::kernels::cpu {

// Cuts a grid into blocks of about 32,768 elements.
struct Blocks {
  Blocks(int64_t rows, int64_t cols, int64_t max_width, int64_t max_height)
      : width(std::clamp<int64_t>(cols, 1, max_width)),
        height(std::clamp<int64_t>(32768 / width, 1, max_height)),
        across(divide_up(cols, width)),
        down(divide_up(rows, height)) {}

  int64_t width;
  int64_t height;
  int64_t across;
  int64_t down;
};

// Calls step(lane, col) over [begin, end), with a value of the widest lane type that fits.
template <class Step>
BERTH_KERNEL void for_lanes(int64_t begin, int64_t end, const Step& step) {
  int64_t col = begin;
  for (; col + Packets<4>::kWidth <= end; col += Packets<4>::kWidth) step(Packets<4>(), col);
  if (col + Packets<2>::kWidth <= end) {
    step(Packets<2>(), col);
    col += Packets<2>::kWidth;
  }
  if (col + Packet::kWidth <= end) {
    step(Packet(), col);
    col += Packet::kWidth;
  }
  for (; col < end; ++col) step(Single(), col);
}

template <std::derived_from<MapKernel> K>
void run(const K& shared, Scratch& scratch) {
  if (scratch.measuring()) return;
  const Blocks blocks(shared.rows, shared.cols, 32768, 32768);
  parallel_for(
      blocks.down * blocks.across, [&](int64_t task, int /*thread*/) __attribute__((flatten)) {
        const K kernel = shared;
        const int64_t top = task / blocks.across * blocks.height;
        const int64_t bottom = std::min(top + blocks.height, kernel.rows);
        const int64_t left = task % blocks.across * blocks.width;
        const int64_t right = std::min(left + blocks.width, kernel.cols);
        for (int64_t row = top; row < bottom; ++row) {
          for_lanes(left, right, [&]<class L>(L /*lane*/, int64_t col) { kernel.template map<L>(row, col); });
        }
      });
}

inline constexpr int kMostSummedColumns = 1024;
// Not a multiple of 4 KiB, which would stall loads behind stores.
inline constexpr int kSumPitch = kMostSummedColumns + 16;

template <class L, class K>
BERTH_KERNEL void add_terms(const K& kernel, int64_t row, int64_t col, float* sums) {
  L terms[K::kSums];
  kernel.terms(row, col, terms);
  BERTH_UNROLL for (int i = 0; i < K::kSums; ++i) store(sums, i * kSumPitch, load<L>(sums, i * kSumPitch) + terms[i]);
}

// Each block is summed in float32, and the blocks in double.
template <std::derived_from<ReduceKernel> K>
void run(const K& shared, Scratch& scratch) {
  const Blocks blocks(shared.rows, shared.cols, kMostSummedColumns, 512);
  auto* partials = scratch.take<float>(blocks.down * K::kSums * shared.cols);
  if (scratch.measuring()) return;

  parallel_for(
      blocks.down * blocks.across, [&](int64_t task, int /*thread*/) __attribute__((flatten)) {
        const K kernel = shared;
        const int64_t band = task / blocks.across;
        const int64_t bottom = std::min((band + 1) * blocks.height, kernel.rows);
        const int64_t left = task % blocks.across * blocks.width;
        const int64_t width = std::min(blocks.width, kernel.cols - left);
        alignas(64) float memory[K::kSums * kSumPitch];
        float* sums = memory;
        for (int i = 0; i < K::kSums; ++i) std::fill_n(sums + i * kSumPitch, width, 0.0F);
        for (int64_t row = band * blocks.height; row < bottom; ++row) {
          for_lanes(0, width,
                    [&]<class L>(L /*lane*/, int64_t col) { add_terms<L>(kernel, row, left + col, sums + col); });
        }
        for (int i = 0; i < K::kSums; ++i) {
          std::copy_n(sums + i * kSumPitch, width, partials + (band * K::kSums + i) * kernel.cols + left);
        }
      });

  parallel_for(blocks.across, [&](int64_t task, int /*thread*/) {
    const int64_t left = task * blocks.width;
    const int64_t width = std::min(blocks.width, shared.cols - left);
    double totals[K::kSums][kMostSummedColumns];
    for (auto& total : totals) std::fill_n(total, width, 0.0);
    for (int64_t row = 0; row < blocks.down * K::kSums; ++row) {
      for (int64_t col = 0; col < width; ++col) totals[row % K::kSums][col] += partials[row * shared.cols + left + col];
    }
    for (int64_t col = 0; col < width; ++col) {
      float sums[K::kSums];
      for (int i = 0; i < K::kSums; ++i) sums[i] = static_cast<float>(totals[i][col]);
      shared.finish(left + col, sums);
    }
  });
}

template <std::derived_from<IndexedKernel> K>
void run(const K& shared, Scratch& scratch) {
  if (scratch.measuring()) return;
  constexpr int64_t kPerTask = 512;
  parallel_for(divide_up(shared.count, kPerTask), [&](int64_t task, int /*thread*/) {
    const K kernel = shared;
    const int64_t end = std::min((task + 1) * kPerTask, kernel.count);
    for (int64_t index = task * kPerTask; index < end; ++index) kernel.template run<Packet>(index);
  });
}

}  // namespace berth::kernels::cpu
