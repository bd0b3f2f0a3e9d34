// The choice among a library's ways to run one call, by an order of preference and by the workspace at hand.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/lowering.h"
#include "kernels/tuning.h"

namespace berth::kernels::cuda {

// Indices of candidates, best first.
using PlanOrder = std::vector<size_t>;

// A plan that may not have been built yet.
struct Candidate {
  size_t workspace = 0;
  bool compiled_at_run_time = false;
  bool contends = false;  // Worth timing. The others are kept for when memory is short.
  bool failed = false;
};

// Takes about as long as a launch, whatever the plan.
bool is_tiny(const PackedConv& conv);

// Where tuning stands with some choices.
struct Standing {
  size_t first = 0;         // The candidate that is preferred for now.
  bool is_due = false;      // This thread should have the order settled before it relies on that.
  bool would_time = false;  // Settling it would time the candidates.
};

class PlanChoices {
 public:
  // Builds a candidate's plan unless that has been done. Throws DeviceError if the library refuses.
  using Build = std::function<void(size_t)>;

  PlanChoices(const Gemm& gemm, bool deterministic);
  PlanChoices(const PackedConv& conv, bool deterministic);
  // For another kind of choice about a convolution than cuDNN's engines.
  PlanChoices(const std::string& kind, const PackedConv& conv, bool deterministic);

  // Candidates are offered in the order of the library's ranking. One is kept as a contender if it is within the cap,
  // the call is not tiny and there are fewer than `max_contenders`. Otherwise it is kept only if it needs less
  // workspace than all before it, or as one of a tiny call's few spares. Returns whether it was kept.
  bool offer(Candidate candidate, size_t max_contenders);
  // No further one would contend, or save enough workspace to be worth looking for.
  bool is_complete(size_t max_contenders) const {
    return is_full(max_contenders) && !wants_spare() && least_workspace() <= 4096;
  }

  const std::vector<Candidate>& candidates() const { return candidates_; }
  // The same in every process that has the same call and candidates.
  const std::string& name() const { return name_; }
  // The contenders that need no more than `workspace`.
  PlanOrder contenders(size_t workspace = SIZE_MAX) const;
  // The library's order, but with the candidates over the cap last, the smallest of them first.
  const PlanOrder& ranking() const { return ranking_; }
  // The least workspace of the candidates that need no compiler, which may be missing. SIZE_MAX if there is none.
  size_t least_workspace() const { return least_workspace(ranking_); }

  // Both throw DeviceError if every candidate has failed.
  ScratchNeed need(const PlanOrder& order) const;
  // The first that fits and can be built.
  size_t pick(const PlanOrder& order, size_t workspace, const Build& build);

  bool has_run() const { return has_run_; }

  void fail(size_t candidate, std::string reason);

 private:
  PlanChoices(const char* kind, const PlanKey& key, size_t cap, bool tiny, bool deterministic);

  bool is_full(size_t max_contenders) const { return tiny_ || contenders().size() >= max_contenders; }
  bool wants_spare() const { return tiny_ && candidates_.size() < 3; }
  size_t least_workspace(const PlanOrder& order) const;
  // Those of `order` that have not failed, or if there are none, those of the ranking.
  PlanOrder usable(const PlanOrder& order) const;

  std::string name_;
  size_t cap_;
  bool tiny_;
  bool has_run_ = false;
  std::vector<Candidate> candidates_;
  PlanOrder ranking_;
  std::string last_failure_;
};

// Not thread-safe.
template <class Plans>
class PlanCache {
 public:
  // `make` is told whether only deterministic plans may be used.
  template <class Make>
  std::shared_ptr<Plans> find(const PlanKey& call, const Make& make) {
    const std::pair key(call, is_deterministic());
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    // Far more than a model has layers. It bounds the host memory of a program whose shapes never repeat.
    if (plans_.size() == 4096) plans_.clear();
    return plans_.emplace(key, std::make_shared<Plans>(make(key.second))).first->second;
  }

 private:
  std::map<std::pair<PlanKey, bool>, std::shared_ptr<Plans>> plans_;
};

}  // namespace berth::kernels::cuda
