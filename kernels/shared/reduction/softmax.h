// Softmax along rows, and cross-entropy.
#pragma once

#include "kernels/shared/elementwise/approximate.h"
#include "kernels/shared/kernel.h"
#include "kernels/shared/rows.h"

namespace berth::kernels {

// For x of at most zero. A lane's own exp may stop short of zero, and what is masked must get no weight at all.
template <class L>
BERTH_KERNEL L exp_or_zero(L x) {
#ifdef __CUDA_ARCH__
  return approximate_exp(x);
#else
  return if_greater(L(-87.0F), x, L(0.0F), exp(x));
#endif
}

// A row's largest logit, and the sum of exp(logit - largest). A row of minus infinity has zero for both.
struct Partition {
  float largest;
  float total;
};

template <class ThreadGroup, class Logit>
BERTH_KERNEL Partition partition(const ThreadGroup& group, int64_t cols, const Logit& logit) {
  const auto larger = [](auto a, auto b) { return max(a, b); };
  const float found = group.fold(cols, -INFINITY, larger, logit);
  const float largest = found == -INFINITY ? 0 : found;
  return {largest,
          sum_over(group, cols, [&]<class L>(L lane, auto col) { return exp_or_zero(logit(lane, col) - L(largest)); })};
}

// Of x * scale. `y` may be `x` itself.
struct Softmax : RowKernel {
  Matrix x;
  Matrix y;
  bool logarithm = false;
  float scale = 1;
  bool zero_if_all_masked = false;  // Otherwise a row of minus infinity gives NaN.
  // Not for the logarithm. Unless `causal_rows` is zero, row r sees only its first `first_visible + r % causal_rows`
  // columns.
  int64_t causal_rows = 0;
  int64_t first_visible = 0;

  std::array<Matrix, 1> fetched() const { return {x}; }

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const int64_t visible = causal_rows > 0 ? first_visible + row % causal_rows : cols;
    const auto given = row_of(group, x, row);
    const auto logit = kept(group, [&]<class L>(L lane, auto col) {
      const L value = given(lane, col) * L(scale);
      if (col + kWidth<L> <= visible) return value;
      return if_greater(L(static_cast<float>(visible)), count_from<L>(col), value, L(-INFINITY));
    });
    // Rounding up leaves whole lanes.
    const int64_t reach = (visible + 31) / 32 * 32;
    const Partition sums = partition(group, reach < cols ? reach : cols, logit);
    const float inverse = sums.total == 0 && zero_if_all_masked ? 0 : 1 / sums.total;
    const float log_total = logarithm ? log(sums.total) : 0;
    group.for_each(cols, [&]<class L>(L lane, auto col) {
      L value(0.0F);
      if (col < visible) {
        const L shifted = logit(lane, col) - L(sums.largest);
        value = logarithm ? shifted - L(log_total) : exp_or_zero(shifted) * L(inverse);
      }
      store(y, row, col, value);
    });
  }
};

// `dx` may be `dy` itself.
struct SoftmaxGradient : RowKernel {
  Matrix y;
  Matrix dy;
  Matrix dx;
  bool logarithm = false;
  float scale = 1;
  bool accumulate = false;

  std::array<Matrix, 2> fetched() const { return {y, dy}; }

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const auto results = row_of(group, y, row);
    const auto gradients = row_of(group, dy, row);
    const float total = sum_over(group, cols, [&](auto lane, auto col) {
      return logarithm ? gradients(lane, col) : gradients(lane, col) * results(lane, col);
    });
    group.for_each(cols, [&]<class L>(L lane, auto col) {
      const L result = results(lane, col);
      const L gradient = gradients(lane, col);
      const L value = logarithm ? gradient - exp_or_zero(result) * L(total) : result * (gradient - L(total));
      store(dx, row, col, value * L(scale), accumulate);
    });
  }
};

// A row's loss is the sum over classes c of -share(c) * log(softmax(logits)[c]), where share(c) is the class's weight
// times smoothing / classes, plus for the target its weight times 1 - smoothing. A target out of range gives NaN.
struct CrossEntropyOperands {
  Matrix logits;
  const int32_t* targets = nullptr;
  const float* weights = nullptr;  // Optional.
  int32_t ignored = 0;
  float smoothing = 0;
  float* partitions = nullptr;  // [rows, 2]: the largest logit and the log of the total, for the gradient.

  template <class L>
  BERTH_KERNEL L weight(int64_t col) const {
    return weights != nullptr ? load<L>(weights, col) : L(1.0F);
  }
  BERTH_KERNEL float target_weight(int32_t target, int64_t classes) const {
    return target >= 0 && target < classes ? weight<float>(target) : NAN;
  }
};

struct CrossEntropy : RowKernel {
  CrossEntropyOperands in;
  float* losses = nullptr;
  float* target_weights = nullptr;  // What each row counts for in a mean.

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const auto logit = [&]<class L>(L /*lane*/, int64_t col) { return load<L>(in.logits, row, col); };
    const Partition sums = partition(group, cols, logit);
    const float log_total = log(sums.total);
    const auto surprise = [&]<class L>(L lane, int64_t col) {
      return in.weight<L>(col) * (L(sums.largest) - logit(lane, col) + L(log_total));
    };
    const float spread = in.smoothing > 0 ? sum_over(group, cols, surprise) / static_cast<float>(cols) : 0;
    if (!group.leads()) return;

    const int32_t target = in.targets[row];
    const float own = target >= 0 && target < cols ? surprise(0.0F, target) : NAN;
    losses[row] = target == in.ignored ? 0 : (1 - in.smoothing) * own + in.smoothing * spread;
    target_weights[row] = target == in.ignored ? 0 : in.target_weight(target, cols);
    in.partitions[2 * row] = sums.largest;
    in.partitions[2 * row + 1] = log_total;
  }
};

struct CrossEntropyGradient : RowKernel {
  CrossEntropyOperands in;
  const float* dlosses = nullptr;
  int64_t dlosses_step = 0;        // Zero if all rows share one.
  const float* divisor = nullptr;  // Optional.
  Matrix dlogits;
  bool accumulate = false;

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const float even = in.smoothing / static_cast<float>(cols);
    const auto weight = [&]<class L>(L /*lane*/, int64_t col) { return in.weight<L>(col); };
    const float spread = in.weights != nullptr && even > 0 ? even * sum_over(group, cols, weight) : in.smoothing;
    const int32_t target = in.targets[row];
    const float own = (1 - in.smoothing) * in.target_weight(target, cols);
    const float factor = dlosses[row * dlosses_step] / (divisor != nullptr ? *divisor : 1);
    const float largest = in.partitions[2 * row];
    const float log_total = in.partitions[2 * row + 1];
    group.for_each(cols, [&]<class L>(L lane, int64_t col) {
      const L probability = exp_or_zero(load<L>(in.logits, row, col) - L(largest) - L(log_total));
      L share = weight(lane, col) * L(even);
      if (target >= col && target < col + kWidth<L>) {
        share = share + if_equal(count_from<L>(0), L(static_cast<float>(target - col)), L(own), L(0.0F));
      }
      const L value = (probability * L(own + spread) - share) * L(factor);
      store(dlogits, row, col, target == in.ignored ? L(0.0F) : value, accumulate);
    });
  }
};

BERTH_KERNEL_FAMILY(SoftmaxKernels, Softmax, SoftmaxGradient, CrossEntropy, CrossEntropyGradient);

}  // namespace berth::kernels
