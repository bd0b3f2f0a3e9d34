// The part of an optimizer step that orthogonalises the directions of weight matrices.
#pragma once

#include <vector>

#include "berth/core/ops/update.h"
#include "core/op.h"
#include "kernels/shared/optim/update.h"

namespace berth {

// Matrices of similar shapes are padded with zeros to one shape, which changes none of their results, so that a whole
// network takes a dozen batches of products.
class MuonPlan {
 public:
  struct Weight {
    int64_t number = 0;     // Among the trained parameters.
    int64_t first_row = 0;  // In the flat buffers.
    int64_t rows = 0;
    int64_t cols = 0;
    float scale = 1;  // Of its orthogonalised direction.
  };

  // The memory of one step.
  struct Workspace {
    Tensor iterates[2];
    Tensor grams;
    Tensor squares;
    Tensor inverse_norms;
    Tensor directions;  // Float32, for the rows of the first group of parameters.
  };

  // On the current device. All `weights` are in the first group.
  MuonPlan(std::vector<Weight> weights, int64_t parameters);

  // One for each parameter.
  const kernels::MuonMatrix* matrices() const { return data<kernels::MuonMatrix>(matrices_); }

  Workspace allocate(const Op& op, const FlatParameters& parameters) const;
  // Fills the workspace's directions, and moves the parameters' second moments on.
  void orthogonalize(const Workspace& memory, const FlatParameters& parameters, const kernels::StepPlan* plan,
                     const kernels::ParameterPlan* plans) const;

 private:
  struct Batch {
    int64_t first = 0;  // In the iterates.
    int64_t count = 0;
    int64_t rows = 0;  // No more than `cols`, but for padding.
    int64_t cols = 0;
  };

  static void iterate(const Batch& batch, const Workspace& memory);

  std::vector<Batch> batches_;
  Tensor matrices_;  // A kernels::MuonMatrix for each parameter.
};

}  // namespace berth
