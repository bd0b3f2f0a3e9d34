#include "kernels/cuda/tuning/tuner.h"

#include <cublasLt.h>
#include <cudnn.h>
#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "berth/host/log.h"
#include "host/cache_folder.h"
#include "kernels/cuda/device/status.h"
#include "kernels/cuda/tuning/benchmark.h"

namespace berth::kernels::cuda {
namespace {

// Raise it when a stored line would come to mean something else, as with another choice of candidates.
constexpr int kVersion = 1;
// The cache has its own, since version 1 also stored what was timed on a busy card.
constexpr int kCacheVersion = 2;

// The number of multiprocessors tells the parts of a divided card apart.
std::string setting_of(int ordinal, int version) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, ordinal), "describe the GPU");
  std::string model = card.name;
  std::replace_if(
      model.begin(), model.end(), [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return fmt::format("{}-{}sm-cudnn{}-cublaslt{}-v{}.tuning", model, card.multiProcessorCount, cudnnGetVersion(),
                     cublasLtGetVersion(), version);
}

bool is_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "ask whether a stream is captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

Tuner::Tuner(int ordinal)
    : setting_(setting_of(ordinal, kVersion)),
      cache_(cache_folder(), setting_of(ordinal, kCacheVersion)),
      card_(ordinal) {}

ScratchNeed Tuner::need(const PlanChoices& choices, size_t dummy_output_bytes) {
  const bool settles = should_settle(choices);
  ScratchNeed need = settles ? need_to_settle(choices, dummy_output_bytes) : choices.need(order_of(choices));
  need.loads_code = settles || !choices.has_run();
  return need;
}

ScratchNeed Tuner::need_to_settle(const PlanChoices& choices, size_t dummy_output_bytes) {
  if (const PlanOrder* cached = cache_.find(choices.name())) return choices.need(*cached);
  ScratchNeed need = choices.need(choices.ranking());
  if (!may_time()) return need;
  for (const size_t index : choices.contenders()) {
    need.for_tuning = std::max(need.for_tuning, dummy_output_bytes + choices.candidates()[index].workspace);
  }
  return need;
}

void Tuner::run(const LibraryCall& call, std::span<std::byte> workspace, cudaStream_t stream) {
  PlanChoices& choices = call.choices;
  if (should_settle(choices) && !is_captured(stream)) settled_.emplace(choices.name(), choose(call, workspace, stream));
  // Only what would be refused in every run gives way to the next, so that results still repeat.
  while (true) {
    const size_t index = choices.pick(order_of(choices), workspace.size(), call.build);
    try {
      return call.issue(index, workspace.data(), nullptr);
    } catch (const Unsupported& error) {
      if (is_captured(stream)) throw;
      choices.fail(index, error.what());
    }
  }
}

Standing Tuner::standing(const PlanChoices& choices) {
  const PlanOrder& order = order_of(choices);
  const bool is_due = should_settle(choices);
  return {order.empty() ? 0 : order.front(), is_due, is_due && cache_.find(choices.name()) == nullptr && may_time()};
}

void Tuner::settle(PlanChoices& choices, bool can_time, const std::function<void(size_t)>& run, cudaStream_t stream) {
  if (!should_settle(choices)) return;
  const auto issue = [&](size_t candidate, std::byte* /*workspace*/, std::byte* /*dummy_output*/) { run(candidate); };
  // A call that lacks the memory for its dummy output is not timed.
  const LibraryCall call{choices, [](size_t /*nothing_to_build*/) {}, issue, can_time ? 0 : SIZE_MAX};
  settled_.emplace(choices.name(), choose(call, {}, stream));
}

void Tuner::restore(std::string_view record) {
  for (auto& [name, order] : parse_orders(record, setting_)) settled_.insert_or_assign(name, std::move(order));
}

bool Tuner::should_settle(const PlanChoices& choices) const {
  return may_tune() && settled_.size() < kMaxShapes && !settled_.contains(choices.name()) &&
         choices.contenders().size() > 1;
}

bool Tuner::may_time() {
  // Do not tune if the cache is read-only: timing noise would make runs differ.
  if (is_deterministic() && !cache_.is_writable()) return false;
  if (!card_.is_shared() || is_tuning_demanded()) return true;
  log_once(LogLevel::kInfo, "Another process uses the GPU, so its kernels are not tuned. That costs about 2% in speed");
  return false;
}

const PlanOrder& Tuner::order_of(const PlanChoices& choices) const {
  const auto found = settled_.find(choices.name());
  return found != settled_.end() ? found->second : choices.ranking();
}

PlanOrder Tuner::choose(const LibraryCall& call, std::span<std::byte> workspace, cudaStream_t stream) {
  PlanChoices& choices = call.choices;
  if (const PlanOrder* cached = cache_.find(choices.name())) return *cached;
  if (workspace.size() < call.dummy_output_bytes) return choices.ranking();

  // What is found while memory is short does not bind a process that has more.
  const PlanOrder fitting = choices.contenders(workspace.size() - call.dummy_output_bytes);
  const std::string name =
      choices.name() + (fitting == choices.contenders() ? "" : fmt::format(" of {}", fitting.size()));
  if (const PlanOrder* cached = cache_.find(name)) return *cached;
  if (fitting.size() < 2 || !may_time()) return choices.ranking();

  const auto [order, is_steady] = benchmark_plans(choices, fitting, stream, [&](size_t index) {
    call.build(index);
    call.issue(index, workspace.data() + call.dummy_output_bytes,
               call.dummy_output_bytes == 0 ? nullptr : workspace.data());
  });
  if (!is_steady) card_.note_shared();
  if (card_.is_shared()) return is_steady && is_tuning_demanded() ? order : choices.ranking();
  // If nothing ran, the fault is more likely the moment's than the candidates'.
  const bool timed = std::find_first_of(order.begin(), order.end(), fitting.begin(), fitting.end()) != order.end();
  return timed ? cache_.store(name, order) : order;
}

}  // namespace berth::kernels::cuda
