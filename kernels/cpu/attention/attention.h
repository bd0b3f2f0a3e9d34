// Fused attention. A thread takes a head, packs its keys and values once, and keeps blocks of scores in its own cache.
#pragma once

#include "kernels/cpu/scratch.h"
#include "kernels/shared/attention.h"

namespace berth::kernels::cpu {

// Whether these kernels are faster than products and a softmax in blocks.
bool fused_attention_pays(const AttentionShape& shape, bool trains);

void run(const AttentionForward& kernel, Scratch& scratch);
void run(const AttentionBackward& kernel, Scratch& scratch);

}  // namespace berth::kernels::cpu
