#include "kernels/cuda/attention/selector.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "berth/host/error.h"
#include "berth/host/log.h"
#include "host/divide_up.h"
#include "kernels/cuda/attention/check.h"
#include "kernels/cuda/kernels/layout.h"

namespace berth::kernels::cuda {
namespace {

AttentionCall call_of(const Kernel& kernel) {
  return std::get<AttentionCall>(std::get<Lowering>(choose_route(kernel, {}, nullptr)).call);
}

// cuDNN builds a plan for more samples or heads than an axis of its grid can have, and fails only at the launch.
bool exceeds_grid(const AttentionShape& shape) { return std::max(shape.samples, shape.heads) > UINT16_MAX; }

// Hopper's gradient takes keys 128 at a time, and does not mask the empty half of a last tile that is half full. The
// queries' gradient is then NaN wherever a log-sum is below -88.7, unless a causal mask hides that half. See
// https://github.com/NVIDIA/cudnn-frontend/pull/628.
bool exposes_half_a_tile(const AttentionShape& shape) {
  return shape.keys % 128 == 64 && !(shape.causal && shape.offset + shape.queries <= shape.keys);
}

// A deterministic gradient keeps the gradient of every score, in whole tiles. The limit on that keeps the memory linear
// in the sequence. What cannot be cut into smaller calls may take more, since blocks are many times slower.
bool is_too_large(const AttentionCall& call) {
  if (!call.is_backward || !call.is_deterministic) return false;
  const AttentionShape& shape = call.operands.forward.shape;
  constexpr int64_t kTile = 128;
  const double tiles = static_cast<double>(shape.samples * shape.heads * divide_up(shape.queries, kTile)) *
                       static_cast<double>(divide_up(shape.keys, kTile));
  const size_t limit = workspace_cap(call) * (shape.samples * shape.key_heads == 1 ? 2 : 1);
  return tiles * kTile * kTile * sizeof(uint16_t) > static_cast<double>(limit);
}

std::string describe(const AttentionKind& kind) {
  return fmt::format("{}{} attention with depths of {} and {}", kind.causal ? "causal " : "", to_string(kind.dtype),
                     kind.depth, kind.value_depth);
}

}  // namespace

// These are cuDNN's limits and faults, but for the last two, on size.
bool AttentionSelector::suits(const AttentionCall& call) const {
  const AttentionBackward& all = call.operands;
  const AttentionForward& in = all.forward;
  const AttentionShape& shape = in.shape;
  if (generation_ < 8 || size_of(in.q.buffer.dtype) != 2 || shape.keys == 1) return false;
  for (const int64_t depth : {shape.depth, shape.value_depth}) {
    if (depth % 8 != 0 || depth > (generation_ == 9 ? 256 : 128)) return false;
  }
  for (const Heads& x : {in.q, in.k, in.v}) {
    for (const int64_t step : {x.sample_step, x.head_step, x.token_step}) {
      if (step <= 0 || !is_aligned(x.buffer, 0) || !is_aligned(x.buffer, step)) return false;
    }
  }
  if (shape.causal && shape.offset != 0 && (shape.offset != shape.keys - shape.queries || in.dropout > 0)) return false;
  if (generation_ == 9 && call.is_backward && exposes_half_a_tile(shape)) return false;
  if (generation_ == 10 && call.is_backward && call.is_deterministic && in.dropout > 0) return false;
  // Blackwell's kernels draw four bits for each weight, which would round any other probability.
  if (generation_ >= 10 && in.dropout * 16 != std::floor(in.dropout * 16)) return false;
  // Generating tokens one by one would need a new plan for each.
  constexpr int64_t kFewestQueries = 16;
  const double scores =
      static_cast<double>(shape.samples * shape.heads * shape.queries) * static_cast<double>(shape.keys);
  return shape.queries >= kFewestQueries && scores >= static_cast<double>(fewest_scores_);
}

Support AttentionSelector::support(const Kernel& kernel) {
  const AttentionCall call = call_of(kernel);
  if (!suits(call)) return {};
  if (exceeds_grid(call.operands.forward.shape) || is_too_large(call)) return {.is_too_large = true};
  const std::lock_guard lock(mutex_);
  const auto agreed = agreed_.find(kind_of(call));
  if (agreed == agreed_.end()) return {.takes = true, .check_bytes = AttentionCheck::bytes(kind_of(call))};
  if (!agreed->second) return {};
  const auto planned = planned_.find(plan_key(call));
  return planned == planned_.end() ? Support{.takes = true, .check_bytes = 1} : Support{.takes = planned->second};
}

void AttentionSelector::check(const Kernel& kernel, const Build& build, Executor& executor, Backend& backend,
                              std::span<std::byte> memory) {
  const AttentionCall call = call_of(kernel);
  const AttentionKind kind = kind_of(call);
  const auto build_passes = [&](const AttentionBackward& operands) {
    try {
      build(call_of(operands.forward));
      if (kind.trains) build(call_of(operands));
      return true;
    } catch (const DeviceError& error) {
      log(LogLevel::kInfo, fmt::format("A {} runs in blocks, which is slower: {}", describe(kind), error.what()));
      return false;
    }
  };
  const std::lock_guard lock(mutex_);
  if (!agreed_.contains(kind)) {
    AttentionCheck small(kind, executor, backend, memory);
    const bool is_planned = build_passes(small.operands());
    std::string fault;
    try {
      if (is_planned) fault = small.find_fault();
    } catch (const Error& error) {
      fault = error.what();
    }
    agreed_[kind] = is_planned && fault.empty();
    if (!fault.empty()) {
      log(LogLevel::kWarning, fmt::format("cuDNN's fused {} failed its check on this GPU: {}. Berth computes it in "
                                          "blocks, more slowly. Please report this",
                                          describe(kind), fault));
    }
  }
  if (!agreed_[kind] || planned_.contains(plan_key(call))) return;
  // This bounds the host memory of a program whose shapes never repeat.
  if (planned_.size() == 4096) planned_.clear();
  planned_[plan_key(call)] = build_passes(call.operands);
}

}  // namespace berth::kernels::cuda
