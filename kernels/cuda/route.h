// The seam for products and convolutions. Their candidates are cuBLASLt, cuDNN's engines, Berth's direct kernels and
// Berth's fused kernels. choose_route() picks among those, and an Executor runs the steps. Nothing here needs CUDA, so
// the tests give the same routes to an executor that runs on the host.
#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "kernels/cuda/fused/plan.h"
#include "kernels/cuda/kernels/direct_conv.h"
#include "kernels/cuda/lowering.h"

namespace berth::kernels::cuda {

// One launch of FusedConvForward or FusedConvBackward. It refers to the kernel's arguments.
struct FusedCall {
  FusedPass pass;
  const void* arguments;
  DType dtype;
  FusedGrid grid;
};

using Route = std::variant<Lowering, DirectConv, FusedCall>;

// The kernel must not be a shared one. `scratch` is as for lower(). Without `direct`, the libraries also get what a
// direct kernel could run.
Route choose_route(const Kernel& kernel, const Card& card, std::byte* scratch, bool direct = true);

// Whose code runs the kernel, as Backend::library() gives it.
std::string_view library_of(const Kernel& kernel, const Card& card, bool direct);

// Runs the steps of routes in the order of the calls.
class Executor {
 public:
  virtual ~Executor() = default;

  virtual void run_shared(const Kernel& kernel, std::span<std::byte> scratch) = 0;
  virtual void run(const DirectConv& kernel, std::span<std::byte> scratch) = 0;
  virtual void run(const FusedCall& call, std::span<std::byte> scratch) = 0;
  virtual void run(const Gemm& call, std::span<std::byte> workspace) = 0;
  virtual void run(const PackedConv& call, std::span<std::byte> workspace) = 0;
  virtual void run(const AttentionCall& call, std::span<std::byte> workspace) = 0;

  // Takes any kernel. Throws InvalidArgument if `scratch` is too small.
  void execute(const Kernel& kernel, const Card& card, std::span<std::byte> scratch, bool direct = true);
  void execute(const Route& route, std::span<std::byte> scratch);
};

// Throws InvalidArgument if `scratch` is smaller than `bytes`.
void require_scratch(size_t bytes, std::span<std::byte> scratch);

}  // namespace berth::kernels::cuda
