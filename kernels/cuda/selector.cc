#include "kernels/cuda/selector.h"

#include <fmt/core.h>

#include "berth/host/error.h"
#include "berth/host/log.h"

namespace berth::kernels::cuda {
namespace {

// The candidates are the rule's choice and then the other one.
constexpr size_t kRulesChoice = 0;

// Indexed by OwnPass.
constexpr const char* kPassNames[] = {"forward", "data gradient", "weight gradient", "fused forward", "fused backward"};

const char* name_of(OwnPass pass) { return kPassNames[static_cast<size_t>(pass)]; }

PackedConv as_call(const OwnLayer& layer) { return {Direction::kForward, layer.shape, layer.dtype}; }

PlanKey key_of(const OwnLayer& layer) {
  PlanKey key = plan_key(as_call(layer));
  key.front() = static_cast<int64_t>(layer.pass);
  return key;
}

void warn_of_fault(const OwnLayer& layer, std::string_view fault) {
  const ConvShape& shape = layer.shape;
  const std::string channels = shape.groups > 1
                                   ? "of each channel by itself"
                                   : fmt::format("from {} to {} channels", shape.in_channels, shape.out_channels);
  log(LogLevel::kWarning,
      fmt::format("Berth's {} kernel for a {} {}x{} convolution {} failed its check against NVIDIA's libraries on this "
                  "GPU: {}. Other kernels run that layer, more slowly. Please report this",
                  name_of(layer.pass), to_string(layer.dtype), shape.y.kernel, shape.x.kernel, channels, fault));
}

}  // namespace

std::shared_ptr<PlanChoices> Selector::choices(const OwnLayer& layer, bool by_rule) {
  return choices_.find(key_of(layer), [&](bool deterministic) {
    // The name holds the rule's choice, so that a stored order keeps its meaning if the rule changes.
    PlanChoices both(fmt::format("{} {}", name_of(layer.pass), by_rule ? "own first" : "own last"), as_call(layer),
                     deterministic);
    for (int candidate = 0; candidate < 2; ++candidate) both.offer({}, 2);
    return both;
  });
}

Verdict Selector::verdict(const OwnLayer& layer, bool by_rule) {
  const std::lock_guard lock(mutex_);
  const OwnLayer small = layer_to_check(layer);
  const auto checked = passed_.find(key_of(small));
  if (checked != passed_.end() && !checked->second) return {};
  const Standing standing = runners_.standing(*choices(layer, by_rule));
  Verdict result{.uses_own = by_rule == (standing.first == kRulesChoice)};
  if (standing.is_due || (result.uses_own && checked == passed_.end())) {
    result.check.bytes = Trial::bytes(small, Trial::Purpose::kCheck, runners_.card());
  }
  if (standing.would_time) result.check.for_tuning = Trial::bytes(layer, Trial::Purpose::kTiming, runners_.card());
  return result;
}

void Selector::examine(const OwnLayer& layer, bool by_rule, const TrialBench& bench) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<PlanChoices> both = choices(layer, by_rule);
  const auto is_own = [by_rule](size_t candidate) { return by_rule == (candidate == kRulesChoice); };
  const Standing standing = runners_.standing(*both);
  if (!standing.is_due && !is_own(standing.first)) return;
  if (!passes_check(layer, bench) || !standing.is_due) return;

  const Card& card = runners_.card();
  const bool has_memory = bench.memory.size() >= Trial::bytes(layer, Trial::Purpose::kTiming, card);
  runners_.settle(*both, has_memory, [&](size_t candidate) {
    Trial(layer, Trial::Purpose::kTiming, card, &bench).issue(is_own(candidate));
  });
}

bool Selector::passes_check(const OwnLayer& layer, const TrialBench& bench) {
  const OwnLayer small = layer_to_check(layer);
  if (const auto checked = passed_.find(key_of(small)); checked != passed_.end()) return checked->second;
  std::string fault;
  try {
    if (checks_ && !Trial(small, Trial::Purpose::kCheck, runners_.card(), &bench).agrees())
      fault = "its results differ from theirs";
  } catch (const Error& error) {
    fault = error.what();
  }
  if (!fault.empty()) warn_of_fault(layer, fault);
  return passed_[key_of(small)] = fault.empty();
}

}  // namespace berth::kernels::cuda
