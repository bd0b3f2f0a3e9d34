#pragma once

#include "berth/detect/train_options.h"
#include "berth/train/optimizer.h"

namespace berth::detect {

// How long a run is and how its optimizer is driven. Batches are numbered from 0 through the whole run.
class Recipe {
 public:
  // Settles every option that was left open.
  Recipe(TrainOptions options, int64_t images, int classes);

  const TrainOptions& options() const { return options_; }
  int epochs() const { return epochs_; }
  int64_t batches_per_epoch() const { return batches_per_epoch_; }
  int64_t batches() const { return batches_; }
  bool has_mosaic(int epoch) const { return epoch < epochs_ - options_.close_mosaic; }

  optim::Optimizer make_optimizer(const std::vector<Parameter>& parameters, DType dtype) const;
  // Sets the rates and the momentum for this batch.
  void schedule(optim::Optimizer& optimizer, int64_t batch) const;
  // How many batches make an update at this point.
  int64_t accumulation(int64_t batch) const;

 private:
  bool is_sgd() const { return options_.optimizer == "SGD"; }
  double warmed(int64_t batch) const;

  TrainOptions options_;
  int64_t batches_per_epoch_;
  int epochs_;
  int64_t batches_;
  int64_t warmup_batches_;
  int64_t full_accumulation_;
};

}  // namespace berth::detect
