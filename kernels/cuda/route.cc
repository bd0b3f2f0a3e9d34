#include "kernels/cuda/route.h"

#include <fmt/core.h>

#include "berth/host/error.h"
#include "kernels/shared/fused_conv.h"

namespace berth::kernels::cuda {
namespace {

template <class K>
FusedCall fused_call(FusedPass pass, const K& kernel, const Card& card) {
  const DType dtype = kernel.weights.dtype;
  std::optional<FusedGrid> grid = card.fuses(dtype) ? plan_fused(pass, kernel.shape, card) : std::nullopt;
  if (!grid) throw InvalidArgument("this GPU has no fused kernel for a convolution that was given to it");
  if (!kernel.has_sums()) grid->scratch_bytes = 0;
  return {pass, &kernel, dtype, *grid};
}

}  // namespace

Route choose_route(const Kernel& kernel, const Card& card, std::byte* scratch, bool direct) {
  if (const auto* fused = kernel.get_if<FusedConvForward>()) return fused_call(FusedPass::kForward, *fused, card);
  if (const auto* fused = kernel.get_if<FusedConvBackward>()) return fused_call(FusedPass::kBackward, *fused, card);
  return kernel.visit<LibraryKernels>([&](const auto& arguments) -> Route {
    if constexpr (requires { direct_conv(arguments); }) {
      if (const auto own = direct ? direct_conv(arguments) : std::nullopt) return *own;
    }
    return lower(arguments, scratch);
  });
}

std::string_view library_of(const Kernel& kernel, const Card& card, bool direct) {
  if (!kernel.is_shared()) {
    const Route route = choose_route(kernel, card, nullptr, direct);
    if (const auto* steps = std::get_if<Lowering>(&route)) {
      return std::holds_alternative<Gemm>(steps->call) ? "cuBLASLt" : "cuDNN";
    }
  }
  return "Berth CUDA";
}

void Executor::execute(const Kernel& kernel, const Card& card, std::span<std::byte> scratch, bool direct) {
  kernel.is_shared() ? run_shared(kernel, scratch)
                     : execute(choose_route(kernel, card, scratch.data(), direct), scratch);
}

void Executor::execute(const Route& route, std::span<std::byte> scratch) {
  if (const auto* direct = std::get_if<DirectConv>(&route)) return run(*direct, scratch);
  if (const auto* fused = std::get_if<FusedCall>(&route)) {
    require_scratch(fused->grid.scratch_bytes, scratch);
    return run(*fused, scratch);
  }
  const auto& steps = std::get<Lowering>(route);
  require_scratch(steps.staging_bytes, scratch);
  for (const auto& copy : steps.copy_in) run_shared(copy, {});
  if (steps.fill) run_shared(*steps.fill, {});
  std::visit([&](const auto& call) { run(call, scratch.subspan(steps.staging_bytes)); }, steps.call);
  if (steps.copy_out) run_shared(*steps.copy_out, {});
  if (steps.add_bias) run_shared(*steps.add_bias, {});
  if (steps.add_parts) run_shared(*steps.add_parts, steps.parts_scratch);
}

void require_scratch(size_t bytes, std::span<std::byte> scratch) {
  if (scratch.size() >= bytes) return;
  throw InvalidArgument(fmt::format("a GPU kernel needs {} bytes of scratch memory, not {}", bytes, scratch.size()));
}

}  // namespace berth::kernels::cuda
