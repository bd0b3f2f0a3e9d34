// Schedules, as functions of progress from 0 to 1, beyond which they stay level:
//
//   optimizer.set_lr(optim::cosine(0.01, 0.0001, double(step) / steps));
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

namespace berth::optim {

inline double linear(double start, double end, double progress) {
  return std::lerp(start, end, std::clamp(progress, 0.0, 1.0));
}

inline double cosine(double start, double end, double progress) {
  return linear(start, end, (1 - std::cos(linear(0, std::numbers::pi, progress))) / 2);
}

}  // namespace berth::optim
