// cuDNN's plans for a convolution. Planning for a described card needs no GPU.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "kernels/cuda/cudnn/dnn_descriptor.h"
#include "kernels/cuda/tuning/plan_choices.h"

namespace berth::kernels::cuda {

// Names the card in an operation graph, a heuristic query or a plan, before that is finalized.
using NameCard = std::function<void(DnnDescriptor&, cudnnBackendDescriptorType_t)>;

// Names the card that the handle was made on.
NameCard card_of(cudnnHandle_t handle);

// The configurations of engines for an operation graph, best first.
std::vector<DnnDescriptor> ranked_engines(const DnnDescriptor& graph, cudnnBackendHeurMode_t mode,
                                          const NameCard& name_card);
// Nothing if cuDNN will not say before the plan is built.
std::optional<size_t> expected_workspace(const DnnDescriptor& configuration);
size_t workspace_of(const DnnDescriptor& plan);

// The engines that cuDNN ranks for a convolution and that multiply and add in float32, with no transform of the
// operands.
class ConvPlans {
 public:
  // Builds no plan, since that loads its kernels into device memory. Throws DeviceError if there is no engine.
  ConvPlans(const PackedConv& conv, bool deterministic, NameCard name_card);

  PlanChoices& choices() { return choices_; }
  bool uses_tensor_cores(size_t candidate) const { return engines_[candidate].tensor_cores; }
  // Built on first use, and then kept. Throws DeviceError if cuDNN refuses.
  const DnnDescriptor& plan(size_t candidate);
  // Frees the host memory of the engines that have no plan, some 25 KiB each. plan() asks cuDNN again if it needs one.
  void forget_unbuilt();

 private:
  struct Engine {
    cudnnBackendHeurMode_t mode;
    size_t rank;
    std::optional<DnnDescriptor> configuration;
    bool tensor_cores = false;
    std::optional<DnnDescriptor> plan;
  };

  std::vector<DnnDescriptor> ranked(cudnnBackendHeurMode_t mode) const;
  void build(Engine& engine) const;

  PackedConv conv_;
  NameCard name_card_;
  std::vector<DnnDescriptor> parts_;  // What the engines were made from, which must outlive them.
  std::vector<Engine> engines_;       // One for each candidate.
  PlanChoices choices_;
};

// The addresses for one run of any of the convolution's plans.
DnnDescriptor bind_operands(const PackedConv& conv, void* workspace);

// Such as "the float32 data gradient of a 3x3 convolution from [8, 40, 40, 64] to [8, 20, 20, 128] (...)".
std::string describe(const PackedConv& conv);

}  // namespace berth::kernels::cuda
