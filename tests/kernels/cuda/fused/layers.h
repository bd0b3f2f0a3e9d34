// Layers that take every variant of the fused kernels between them.
#pragma once

#include "tests/support/emulated_gpu/emulated_gpu.h"

namespace berth::kernels::cuda {

inline constexpr Card kA100Card{108, 166912, 167936};
inline constexpr Card kRtx3090Card{82, 101376, 102400};

struct Layer {
  int in;
  int out;
  int kernel;
  int stride = 1;
  Card card = kH100Card;
  int groups = 1;
};

constexpr Layer depthwise(int channels, int stride) { return {channels, channels, 3, stride, kH100Card, channels}; }

// Their channels fill neither a block nor a product.
inline constexpr Layer kForwardLayers[] = {
    {8, 24, 1},       {40, 56, 1},      {24, 72, 1},     {56, 136, 1},   {16, 248, 1},
    {24, 8, 3},       {40, 24, 3},      {8, 56, 3},      {120, 72, 3},   {24, 72, 3},
    {120, 56, 3},     {8, 24, 3, 2},    {24, 104, 3, 2}, {56, 40, 3, 2}, {64, 64, 3, 1, kRtx3090Card},
    depthwise(40, 1), depthwise(72, 2), {3, 8, 3, 2},    {3, 56, 3, 2},  {3, 72, 7, 2}};
inline constexpr Layer kBackwardLayers[] = {{24, 8, 1},       {88, 88, 1},
                                            {56, 40, 1},      {120, 104, 1},
                                            {72, 72, 1},      {40, 168, 1},
                                            {24, 8, 3},       {56, 40, 3},
                                            {24, 72, 3},      {24, 104, 3},
                                            {8, 24, 3, 2},    {56, 56, 3, 2},
                                            {24, 120, 3, 2},  {64, 64, 3, 1, kA100Card},
                                            depthwise(40, 1), depthwise(72, 2),
                                            {3, 8, 3, 2},     {3, 56, 3, 2},
                                            {3, 40, 7, 2}};

inline ConvShape shape_of(const Layer& layer, int batch, int height, int width) {
  const auto axis = [&](int in) {
    return ConvAxis{in, (in - 1) / layer.stride + 1, layer.kernel, layer.stride, layer.kernel / 2};
  };
  return {batch, layer.in, layer.out, layer.groups, axis(height), axis(width)};
}

}  // namespace berth::kernels::cuda
