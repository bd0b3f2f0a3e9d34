#include "kernels/cuda/tuning/plan_choices.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/host/error.h"

namespace berth::kernels::cuda {
namespace {

constexpr double kTinyMultiplications = 1 << 22;

bool is_tiny(const Gemm& gemm) {
  const double terms = gemm.a.transposed ? gemm.a.rows : gemm.a.cols;
  return terms * gemm.c.rows * gemm.c.cols * gemm.batch < kTinyMultiplications;
}

}  // namespace

bool is_tiny(const PackedConv& conv) {
  const ConvShape& shape = conv.shape;
  const int64_t terms = int64_t{shape.y.kernel} * shape.x.kernel * (shape.in_channels / shape.groups);
  return static_cast<double>(terms) * shape.batch * shape.y.out * shape.x.out * shape.out_channels <
         kTinyMultiplications;
}

PlanChoices::PlanChoices(const Gemm& gemm, bool deterministic)
    : PlanChoices("product", plan_key(gemm), workspace_cap(gemm), is_tiny(gemm), deterministic) {}

PlanChoices::PlanChoices(const PackedConv& conv, bool deterministic)
    : PlanChoices("convolution", conv, deterministic) {}

PlanChoices::PlanChoices(const std::string& kind, const PackedConv& conv, bool deterministic)
    : PlanChoices(kind.c_str(), plan_key(conv), workspace_cap(conv), is_tiny(conv), deterministic) {}

PlanChoices::PlanChoices(const char* kind, const PlanKey& key, size_t cap, bool tiny, bool deterministic)
    : name_(kind), cap_(cap), tiny_(tiny) {
  for (const int64_t value : key) name_ += fmt::format(" {}", value);
  name_ += deterministic ? " deterministic:" : ":";
}

bool PlanChoices::offer(Candidate candidate, size_t max_contenders) {
  candidate.contends = candidate.workspace <= cap_ && !is_full(max_contenders);
  const bool is_spare = wants_spare() && candidate.workspace <= cap_;
  if (!candidate.contends && !is_spare && candidate.workspace >= least_workspace()) return false;
  const auto over_cap = [&](size_t index) { return candidates_[index].workspace > cap_; };
  ranking_.insert(std::find_if(ranking_.begin(), ranking_.end(), over_cap), candidates_.size());
  candidates_.push_back(candidate);
  name_ += fmt::format(" {}{}", candidate.workspace, candidate.compiled_at_run_time ? "c" : "");
  return true;
}

PlanOrder PlanChoices::contenders(size_t workspace) const {
  PlanOrder found;
  for (const size_t index : ranking_) {
    if (candidates_[index].contends && candidates_[index].workspace <= workspace) found.push_back(index);
  }
  return found;
}

ScratchNeed PlanChoices::need(const PlanOrder& order) const {
  const PlanOrder left = usable(order);
  const size_t best = candidates_[left.front()].workspace;
  const size_t least = least_workspace(left);
  return least == SIZE_MAX ? ScratchNeed{best, best} : ScratchNeed{least, std::max(least, best)};
}

size_t PlanChoices::pick(const PlanOrder& order, size_t workspace, const Build& build) {
  for (const size_t index : usable(order)) {
    if (candidates_[index].workspace > workspace) continue;
    try {
      build(index);
      has_run_ = true;
      return index;
    } catch (const DeviceError& error) {
      fail(index, error.what());
    }
  }
  if (!last_failure_.empty()) throw DeviceError(last_failure_);
  throw InvalidArgument("a GPU kernel was given less scratch memory than it asked for");
}

void PlanChoices::fail(size_t candidate, std::string reason) {
  candidates_[candidate].failed = true;
  last_failure_ = std::move(reason);
}

size_t PlanChoices::least_workspace(const PlanOrder& order) const {
  size_t least = SIZE_MAX;
  for (const size_t index : order) {
    if (!candidates_[index].compiled_at_run_time) least = std::min(least, candidates_[index].workspace);
  }
  return least;
}

PlanOrder PlanChoices::usable(const PlanOrder& order) const {
  for (PlanOrder left : {order, ranking_}) {
    std::erase_if(left, [&](size_t index) { return index >= candidates_.size() || candidates_[index].failed; });
    if (!left.empty()) return left;
  }
  throw DeviceError(last_failure_);
}

}  // namespace berth::kernels::cuda
