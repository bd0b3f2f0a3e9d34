// Convolutions that also do the work of the batch norms around them.
#pragma once

#include "kernels/cpu/scratch.h"
#include "kernels/shared/fused_conv.h"

namespace berth::kernels::cpu {

bool can_fuse(DType dtype);
// Whether a layer can be fused, and gains by it.
bool fusion_pays(const ConvShape& shape, DType dtype);
// As Backend's.
int64_t packed_weight_floats(const InferenceConv& kernel);

// Returns false, and does nothing, unless the kernel is one of fused_conv.h. A weight gradient is written as one part.
bool run_if_fused(const Kernel& kernel, Scratch& scratch);

}  // namespace berth::kernels::cpu
