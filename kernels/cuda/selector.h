#pragma once

#include <map>
#include <mutex>

#include "kernels/cuda/runners.h"
#include "kernels/cuda/switches.h"
#include "kernels/cuda/trial.h"

namespace berth::kernels::cuda {

struct Verdict {
  bool uses_own = false;
  // If this asks for memory, the verdict is provisional until examine() has had it.
  CheckNeed check;
};

// Decides, for one card, whether a layer runs on Berth's kernel or on the alternative that Trial describes. The fixed
// rule decides unless tuning finds the other way faster. A kernel that has given other results than the libraries is
// never used. Thread-safe.
class Selector {
 public:
  explicit Selector(Runners& runners) : runners_(runners) {}

  // `by_rule` says whether the fixed rule picks Berth's kernel.
  Verdict verdict(const OwnLayer& layer, bool by_rule);
  // Does the check and the tuning that are due, and waits for them.
  void examine(const OwnLayer& layer, bool by_rule, const TrialBench& bench);

 private:
  std::shared_ptr<PlanChoices> choices(const OwnLayer& layer, bool by_rule);
  bool passes_check(const OwnLayer& layer, const TrialBench& bench);

  Runners& runners_;
  const bool checks_ = read_switches().convolution_checks;
  std::mutex mutex_;
  std::map<PlanKey, bool> passed_;  // By the key of the check's layer.
  PlanCache<PlanChoices> choices_;
};

}  // namespace berth::kernels::cuda
