// The files that describe a training run.
#pragma once

#include "berth/detect/trainer.h"
#include "berth/train/optimizer.h"

namespace berth::detect {

// Writes args.yaml and the header of results.csv.
void start_record(const TrainingPlan& plan, const Device& device);
// Adds a row to results.csv.
void record_epoch(const std::filesystem::path& folder, const EpochResult& epoch, const optim::Optimizer& optimizer);

}  // namespace berth::detect
