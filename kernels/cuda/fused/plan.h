// Which layers the fused convolutions take, and how they are laid over a card. Nothing here needs CUDA.
#pragma once

#include <optional>

#include "kernels/cuda/fused/variants.h"
#include "kernels/shared/library_kernels.h"

namespace berth::kernels::cuda {

// What the fused convolutions need to know of a card. The default stands for one that cannot run them.
struct Card {
  int multiprocessors = 0;
  int block_shared_bytes = 0;  // The most that one block can ask for.
  int multiprocessor_shared_bytes = 0;

  bool fuses(DType dtype) const {
    return multiprocessors > 0 && (dtype == DType::kBFloat16 || dtype == DType::kFloat16);
  }
};

enum class FusedPass : uint8_t { kForward, kBackward };

// A layer that is of no special kind counts as dense, whether or not a variant can run it.
FusedKind fused_kind(const ConvShape& shape);

// Empty if no variant can run the layer on that card. The variant depends on neither the batch nor the image size.
std::optional<FusedGrid> plan_fused(FusedPass pass, const ConvShape& shape, const Card& card);

// The fixed rule: whether that plan is at least as fast as the libraries with separate batch norm kernels.
bool is_worth_fusing(FusedPass pass, const ConvShape& shape, const Card& card, const FusedGrid& grid);

}  // namespace berth::kernels::cuda
