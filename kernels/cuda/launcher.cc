#include "kernels/cuda/launcher.h"

#include <algorithm>

#include "kernels/cuda/scratch.h"

namespace berth::kernels::cuda {
namespace {

// Empty unless one of the direct kernels can run the kernel. The fixed rule always picks those.
std::optional<OwnLayer> direct_layer(const Kernel& kernel) {
  if (const auto* forward = kernel.get_if<ConvForward>(); forward != nullptr && direct_conv(*forward)) {
    return OwnLayer{OwnPass::kForward, forward->y.buffer.dtype, forward->shape};
  }
  if (const auto* data = kernel.get_if<ConvDataGradient>(); data != nullptr && direct_conv(*data)) {
    return OwnLayer{OwnPass::kDataGradient, data->dy.buffer.dtype, data->shape};
  }
  if (const auto* weights = kernel.get_if<ConvWeightGradient>(); weights != nullptr && direct_conv(*weights)) {
    return OwnLayer{OwnPass::kWeightGradient, weights->dy.buffer.dtype, weights->shape};
  }
  return std::nullopt;
}

}  // namespace

Verdict Launcher::direct_verdict(const Kernel& kernel) {
  const std::optional<OwnLayer> layer = direct_layer(kernel);
  return layer ? selector_.verdict(*layer, true) : Verdict();
}

ScratchNeed Launcher::scratch_need(const Kernel& kernel) {
  if (kernel.is_shared()) return shared_scratch(kernel);
  const Verdict direct = direct_verdict(kernel);
  const Route route = choose_route(kernel, runners_.card(), nullptr, direct.uses_own);
  ScratchNeed need =
      scratch_for(route, [&](const auto& /*call*/) { return runners_.workspace_need(std::get<Lowering>(route)); });
  need.check = direct.check;
  return need;
}

void Launcher::launch(const Kernel& kernel, std::span<std::byte> scratch, Executor& executor) {
  executor.execute(kernel, runners_.card(), scratch, direct_verdict(kernel).uses_own);
}

std::string_view Launcher::library(const Kernel& kernel) {
  return library_of(kernel, runners_.card(), direct_verdict(kernel).uses_own);
}

template <class Visit>
void Launcher::for_fused_passes(const ConvShape& shape, DType dtype, const Visit& visit) const {
  if (!fuses(dtype)) return;
  for (const FusedPass pass : {FusedPass::kForward, FusedPass::kBackward}) {
    const std::optional<FusedGrid> grid = plan_fused(pass, shape, runners_.card());
    if (!grid) continue;
    const OwnLayer layer{pass == FusedPass::kForward ? OwnPass::kFusedForward : OwnPass::kFusedBackward, dtype, shape};
    visit(layer, *grid, is_worth_fusing(pass, shape, runners_.card(), *grid));
  }
}

ConvFusion Launcher::conv_fusion(const ConvShape& shape, DType dtype) {
  const FusedKind kind = fused_kind(shape);
  ConvFusion fusion{.is_stem = kind == FusedKind::kStem,
                    .packs_slices = fuses(dtype) && !shape.is_pointwise() && kind == FusedKind::kDense};
  for_fused_passes(shape, dtype, [&](const OwnLayer& layer, const FusedGrid& grid, bool by_rule) {
    const Verdict verdict = selector_.verdict(layer, by_rule);
    fusion.check.bytes = std::max(fusion.check.bytes, verdict.check.bytes);
    fusion.check.for_tuning = std::max(fusion.check.for_tuning, verdict.check.for_tuning);
    if (!verdict.uses_own) return;
    if (layer.pass == OwnPass::kFusedForward) {
      fusion.forward = true;
    } else {
      fusion.weight_parts = grid.blocks;
    }
  });
  return fusion;
}

Support Launcher::support(const Kernel& kernel) {
  // Only from Ampere on is a 16-bit product sure to have every epilogue.
  if (const auto* product = kernel.get_if<Matmul>()) return {generation_ >= 8 && takes_epilogue(*product)};
  return attention_.support(kernel);
}

void Launcher::check_support(const Kernel& kernel, const TrialBench& bench) {
  const auto build = [this](const AttentionCall& call) { runners_.build(call); };
  attention_.check(kernel, build, bench.executor, bench.backend, bench.memory);
}

void Launcher::check_kernel(const Kernel& kernel, const TrialBench& bench) {
  if (const std::optional<OwnLayer> layer = direct_layer(kernel)) selector_.examine(*layer, true, bench);
}

void Launcher::check_fusion(const ConvShape& shape, DType dtype, const TrialBench& bench) {
  for_fused_passes(shape, dtype, [&](const OwnLayer& layer, const FusedGrid& /*grid*/, bool by_rule) {
    selector_.examine(layer, by_rule, bench);
  });
}

}  // namespace berth::kernels::cuda
