// All that a model and its optimizers need to go on as if they had never stopped:
//
//   save_checkpoint("last.safetensors", model, {optimizer}, {{"step", std::to_string(step)}});
//   step = std::stoi(load_checkpoint("last.safetensors", model, {optimizer}).at("step"));
//
// A checkpoint is also a weights file. Under the model's own names it has the tensors to predict with, which are the
// moving averages if an optimizer keeps any. The names of all others start with "checkpoint/". It also records
// the GPU kernels that tuning chose, and loading it on the same kind of card and libraries brings those back.
#pragma once

#include <functional>

#include "berth/train/optimizer.h"
#include "berth/train/safetensors.h"

namespace berth {

using Optimizers = std::vector<std::reference_wrapper<optim::Optimizer>>;

// Replaces `path` atomically and durably, with a checksum. It may be called between the batches of one update, and it
// throws while the averages are swapped in. `metadata` is for the caller's own state, such as its place in the data.
void save_checkpoint(const std::filesystem::path& path, const Module& model, const Optimizers& optimizers,
                     Metadata metadata = {});

// The same in two parts, for a loop that should not wait for the disk: this one copies the state to the host, and its
// result's save() may then run on another thread while training goes on.
Snapshot snapshot_checkpoint(const Module& model, const Optimizers& optimizers, Metadata metadata = {},
                             HostCopy how = HostCopy::kAlways);
// Only the tensors to predict with, in the checkpoint's own memory.
Snapshot weights_in(const Snapshot& checkpoint, Metadata metadata = {});

// Restores a model and optimizers that were built like the saved ones, on any device, and returns the metadata. Throws
// FileError, and changes nothing, if the file is damaged, is not a checkpoint or does not fit them.
Metadata load_checkpoint(const std::filesystem::path& path, Module& model, const Optimizers& optimizers);

// Checks the file in the same way, without opening a device.
Metadata read_checkpoint_metadata(const std::filesystem::path& path);

}  // namespace berth
