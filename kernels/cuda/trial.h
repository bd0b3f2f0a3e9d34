// Runs one of Berth's convolution kernels and its alternative on the card itself, to compare their results or times.
#pragma once

#include <random>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/route.h"
#include "kernels/shared/fused_conv.h"

namespace berth::kernels::cuda {

// The first three are the direct kernels.
enum class OwnPass : uint8_t { kForward, kDataGradient, kWeightGradient, kFusedForward, kFusedBackward };

struct OwnLayer {
  OwnPass pass;
  DType dtype;
  ConvShape shape;
};

// A layer of two small images that runs the same code in the same layout, and so stands for all like it.
OwnLayer layer_to_check(const OwnLayer& layer);

// Where a trial runs. `backend` copies in order with the work of `executor`.
struct TrialBench {
  Executor& executor;
  Backend& backend;
  std::span<std::byte> memory;
};

// The alternative to a direct kernel is the libraries. That to a fused kernel is a convolution and separate batch norm
// kernels. A check gives that convolution to the libraries, and timing gives it to whatever the fixed rule picks.
class Trial {
 public:
  enum class Purpose : uint8_t { kCheck, kTiming };

  // The device memory that a trial takes.
  static size_t bytes(const OwnLayer& layer, Purpose purpose, const Card& card) {
    return Trial(layer, purpose, card, nullptr).taken_;
  }

  // `bench` is null only for bytes(). Throws InvalidArgument if it has too little memory.
  Trial(const OwnLayer& layer, Purpose purpose, const Card& card, const TrialBench* bench);

  // Issues Berth's kernel or the alternative, on whatever the memory holds. Both throw DeviceError.
  void issue(bool own) const;
  // Runs both on the same made-up values, and waits for the results.
  bool agrees() const;

 private:
  using Results = std::vector<std::vector<float>>;

  struct Array : Matrix {
    int64_t rows = 0;

    float* row(int64_t index) const { return static_cast<float*>(buffer.data) + index * pitch; }
    NormCoefficients coefficients() const { return {row(0), row(1), row(2), row(3)}; }
    size_t bytes() const { return rows * pitch * size_of(buffer.dtype); }
  };

  Array take(int64_t rows, int64_t cols, DType dtype);
  void fill(const Array& array, float low, float high, std::minstd_rand& random) const;
  std::vector<float> read(const Array& array) const;
  std::vector<float> read_row(const Array& table, int64_t row) const;
  Results run(bool own) const;

  bool is_stem() const { return fused_kind(layer_.shape) == FusedKind::kStem; }
  int normalized_channels() const;
  // The input as a fused kernel takes it, and the launch that writes the same values to `x_`.
  ConvInput input() const;
  void write_input() const;
  NormParameterGradient input_norm(Activation activation) const;
  void launch(const Kernel& kernel, bool direct = false) const;
  void launch_fused(const Kernel& kernel) const;
  void fused_forward(bool own) const;
  void fused_backward(bool own) const;

  OwnLayer layer_;
  Purpose purpose_;
  const Card& card_;
  const TrialBench* bench_;
  size_t taken_ = 0;
  Array raw_x_, x_, dx_, y_, dy_, weights_, weight_parts_, x_table_, y_table_, scratch_;
};

}  // namespace berth::kernels::cuda
