#pragma once

#include "kernels/cpu/gemm/fusion.h"
#include "kernels/shared/library_kernels.h"

namespace berth::kernels::cpu {

// Each is optional, and takes the place of the kernel's matrix.
struct ComputedOperands {
  const ComputedMatrix* x = nullptr;
  const ComputedMatrix* dy = nullptr;
};

// Each picks the fastest algorithm for the shape. Only layers with one group can have computed operands.
void run(const ConvForward& kernel, Scratch& scratch, const Fusion& fusion = {});
void run(const ConvDataGradient& kernel, Scratch& scratch, const Fusion& fusion = {});
void run(const ConvWeightGradient& kernel, Scratch& scratch, const ComputedOperands& computed = {});

}  // namespace berth::kernels::cpu
