#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/kernels/geometry.h"
#include "kernels/cuda/route.h"

namespace berth::kernels::cuda {

// A call that adds to its output is timed on a stand-in for it, at the start of the workspace. The rest stays aligned.
inline size_t dummy_output_bytes(bool accumulate, int64_t elements, DType dtype) {
  return accumulate ? (elements * size_of(dtype) + 255) / 256 * 256 : 0;
}

inline size_t dummy_output_bytes(const Gemm& gemm) {
  const GemmOperand& c = gemm.c;
  const int64_t last_column =
      (gemm.calls - 1) * c.call_step + (gemm.batch - 1) * c.batch_step + (c.cols - 1) * c.leading;
  return dummy_output_bytes(gemm.accumulate, last_column + c.rows, c.buffer.dtype);
}

inline size_t dummy_output_bytes(const PackedConv& conv) {
  const ConvShape& shape = conv.shape;
  // Indexed by Direction.
  const int64_t elements[] = {int64_t{shape.batch} * shape.y.out * shape.x.out * shape.out_channels,
                              int64_t{shape.batch} * shape.y.in * shape.x.in * shape.in_channels, weight_count(shape)};
  return dummy_output_bytes(conv.accumulate, elements[static_cast<size_t>(conv.direction)], conv.dtype);
}

inline size_t dummy_output_bytes(const AttentionCall& /*call*/) { return 0; }

// `workspace` gives the ScratchNeed of a Lowering's call.
template <class Workspace>
ScratchNeed scratch_for(const Route& route, const Workspace& workspace) {
  if (const auto* fused = std::get_if<FusedCall>(&route)) return {fused->grid.scratch_bytes, fused->grid.scratch_bytes};
  if (const auto* direct = std::get_if<DirectConv>(&route)) {
    const size_t bytes = std::visit(
        []<class K>([[maybe_unused]] const K& own) -> size_t {
          if constexpr (std::is_base_of_v<ReduceKernel, K>) return reduce_geometry(own, K::kSums).scratch_bytes;
          return 0;
        },
        *direct);
    return {bytes, bytes};
  }
  const auto& steps = std::get<Lowering>(route);
  const ScratchNeed need = std::visit(workspace, steps.call);
  return {.least = steps.staging_bytes + need.least,
          .wanted = steps.staging_bytes + need.wanted,
          .for_tuning = steps.staging_bytes + need.for_tuning,
          .loads_code = need.loads_code};
}

inline ScratchNeed shared_scratch(const Kernel& kernel) {
  const std::optional<ReductionShape> reduction = kernel.reduction();
  const size_t bytes = reduction ? reduce_geometry(*reduction).scratch_bytes : 0;
  return {bytes, bytes};
}

// By the fixed rule.
template <class Workspace>
ScratchNeed scratch_for(const Kernel& kernel, const Card& card, const Workspace& workspace) {
  return kernel.is_shared() ? shared_scratch(kernel) : scratch_for(choose_route(kernel, card, nullptr), workspace);
}

}  // namespace berth::kernels::cuda
