#pragma once

#include "berth/detect/step.h"
#include "berth/train/data_parallel.h"
#include "detect/loader/cache_budget.h"
#include "detect/loader/device_prefetcher.h"
#include "detect/trainer/run_state.h"
#include "detect/trainer/schedule.h"

namespace berth::detect {

// A detector's part in the training loop, on the current device, for a run whose plan is settled.
class Run final : private TrainingTask {
 public:
  // Everything that it refers to outlives it. `step_bytes` is as in CacheBudget::Run.
  Run(TrainingPlan plan, const Schedule& schedule, const Model& model, Dataset dataset,
      const TrainingCallbacks& callbacks, const World& world, std::function<size_t()> step_bytes);

  // Takes the tensors and the progress from a checkpoint. Says so if the data or the arithmetic have changed.
  void resume_from(const std::filesystem::path& checkpoint) { loop_.restore(checkpoint); }
  // The first rank has the folder, and the others none.
  TrainingResult carry_out(const RunFolder* folder);

 private:
  int64_t batches_per_epoch() const override { return schedule_.batches_per_epoch(); }
  int64_t batches_left(const Position& at) const override { return schedule_.batches_left(at); }
  int64_t accumulation(const Position& at) const override { return schedule_.accumulation(at); }
  bool validates(const Position& at) const override { return schedule_.validates(at); }
  bool is_out_of_time(const Position& at) const override { return schedule_.is_out_of_time(at); }

  void begin_batches(const Position& at) override;
  void end_batches() override;
  Batch learn(const Position& at, bool updates) override;
  Tensor repeat(const Position& at) override;
  bool validate() override;
  Results results(const EpochRecord& record) override;

  std::function<Metadata()> save() const override;
  LoopState restore(const Metadata& metadata) override;
  void restore_best(bool is_lost) override;
  std::function<void()> report(const Facts& facts) const override;

  void on_start() override;
  void on_progress(const LoopProgress& now) override;
  void on_epoch(const EpochRecord& record) override;

  LoopOptions loop_options() const;
  bool should_stop() const { return callbacks_.should_stop && callbacks_.should_stop(); }
  void require_same_run() const;
  Loader<TrainingBatch> batches_from(const Position& at) const;
  void prefetch(int64_t step);
  // Of the moving average, unless given another detector. Nothing if it was stopped.
  std::optional<Validation> score(const Detector* other = nullptr);
  void advise(const EpochResult& epoch);

  TrainingPlan plan_;
  const Schedule& schedule_;
  const TrainOptions& options_;
  const Model& model_;
  const TrainingCallbacks& callbacks_;
  const World& world_;
  RunState state_;
  CacheBudget cache_;
  TrainingData train_;
  EvaluationData val_;
  optim::Optimizer optimizer_;
  DataParallel parallel_;
  TrainingStep step_;
  DevicePrefetcher prefetcher_;
  std::optional<Loader<TrainingBatch>> batches_;  // While an epoch's are trained on.

  std::optional<Validation> validation_;  // From validate() to results().
  EpochResult latest_;                    // With the scores of each class, which the loop's record lacks.
  bool scoring_changed_ = false;          // Since the checkpoint.
  bool has_advised_ = false;
  TrainingLoop loop_;
};

}  // namespace berth::detect
