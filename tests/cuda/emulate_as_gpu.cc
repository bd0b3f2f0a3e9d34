// Linked into a program, this puts the emulated device in the GPU's place.
#include "berth/placement/platform.h"
#include "emulated_gpu.h"

namespace {

[[maybe_unused]] const bool registered =
    (berth::register_platform(berth::kernels::cuda::emulated_platform("GPU")), true);

}  // namespace
