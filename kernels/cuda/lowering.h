// Turns a tuned kernel into one call of cuBLASLt or cuDNN, and the shared kernels around it. Nothing here touches a
// GPU.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "kernels/cuda/attention/call.h"
#include "kernels/shared/elementwise/elementwise.h"
#include "kernels/shared/library_kernels.h"
#include "kernels/shared/reduction/reductions.h"

namespace berth::kernels::cuda {

// A column-major matrix as it is stored.
struct GemmOperand {
  Buffer buffer;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t leading = 0;
  bool transposed = false;
  int64_t batch_step = 0;  // In elements, as is the next.
  int64_t call_step = 0;

  void* data(int64_t call, int64_t index_in_batch = 0) const;
  // The largest power of two, up to kVectorBytes, that divides the address of every column.
  uint32_t alignment() const;
};

// c = op(a) * op(b), or c += that, in cuBLAS's terms.
struct Gemm {
  GemmOperand a;
  GemmOperand b;
  GemmOperand c;
  bool accumulate = false;
  // cuBLASLt has one batch axis, so a second takes several calls.
  int64_t batch = 1;
  int64_t calls = 1;
  bool tf32 = false;
  // For one product that does not accumulate: c = epilogue(product + bias). The bias has c's dtype.
  bool has_bias = false;
  const void* bias = nullptr;
  Epilogue epilogue = Epilogue::kNone;
  bool keeps_input = false;  // Of the epilogue, in `before_epilogue`.
  void* before_epilogue = nullptr;
};

inline int64_t weight_count(const ConvShape& shape) {
  return int64_t{shape.out_channels} * shape.y.kernel * shape.x.kernel * (shape.in_channels / shape.groups);
}

enum class Direction : uint8_t { kForward, kDataGradient, kWeightGradient };

// A convolution whose three tensors are packed, aligned to kVectorBytes and of one dtype. The direction says which of
// them is written: y, x or w. cuDNN's fast engines need this form, and would otherwise copy to it themselves.
struct PackedConv {
  Direction direction = Direction::kForward;
  ConvShape shape;
  DType dtype = DType::kFloat32;
  bool accumulate = false;
  void* x = nullptr;
  void* w = nullptr;
  void* y = nullptr;
  bool tf32 = false;
};

// The steps, in their order.
struct Lowering {
  std::vector<Elementwise<Copy>> copy_in;
  std::optional<Elementwise<Fill>> fill;
  std::variant<Gemm, PackedConv, AttentionCall> call;
  std::optional<Elementwise<Copy>> copy_out;
  std::optional<Elementwise<Arithmetic>> add_bias;
  std::optional<SumRows> add_parts;  // Of a product whose sum was cut into a batch.
  std::span<std::byte> parts_scratch;
  // How much of the start of scratch memory the copies take. The rest is the library's workspace, and stays aligned.
  size_t staging_bytes = 0;
};

// With a null `scratch`, everything but the addresses of the copies is still right.
Lowering lower(const Matmul& kernel, std::byte* scratch);
Lowering lower(const ConvForward& kernel, std::byte* scratch);
Lowering lower(const ConvDataGradient& kernel, std::byte* scratch);
Lowering lower(const ConvWeightGradient& kernel, std::byte* scratch);
Lowering lower(const AttentionForward& kernel, std::byte* scratch);
Lowering lower(const AttentionBackward& kernel, std::byte* scratch);

// Whether cuBLASLt applies the product's bias and epilogue itself.
bool takes_epilogue(const Matmul& kernel);

// A plan asks only for the part of this that it uses.
size_t workspace_cap(const Gemm& gemm);
size_t workspace_cap(const PackedConv& conv);
size_t workspace_cap(const AttentionCall& call);

// All that the choice of a library's kernel depends on.
using PlanKey = std::array<int64_t, 23>;
PlanKey plan_key(const Gemm& gemm);
PlanKey plan_key(const PackedConv& conv);
PlanKey plan_key(const AttentionCall& call);

}  // namespace berth::kernels::cuda
