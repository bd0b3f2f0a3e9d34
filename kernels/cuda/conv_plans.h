// cuDNN's plans for a convolution. Planning for a described card needs no GPU.
#pragma once

#include <functional>
#include <string>

#include "dnn_descriptor.h"
#include "plan_choices.h"

namespace berth::kernels::cuda {

// Names the card in an operation graph, a heuristic query or a plan, before that is finalized.
using NameCard = std::function<void(DnnDescriptor&, cudnnBackendDescriptorType_t)>;

struct ConvPlan {
  DnnDescriptor configuration;
  DnnDescriptor plan;
  bool tensor_cores = false;
};

struct ConvPlans {
  // What the plans were made from, which must outlive them.
  std::vector<DnnDescriptor> parts;
  PlanChoices<ConvPlan> choices;
};

// Only plans that give the same bits on every run, and that multiply and add in float32 with no transform of the
// operands. Throws DeviceError if there is none.
ConvPlans plan_convolution(const PackedConv& conv, const NameCard& name_card);

// The addresses for one run of any of the convolution's plans.
DnnDescriptor bind_operands(const PackedConv& conv, void* workspace);

// Such as "the float32 data gradient of a 3x3 convolution from [8, 40, 40, 64] to [8, 20, 20, 128] (...)".
std::string describe(const PackedConv& conv);

}  // namespace berth::kernels::cuda
