// The module's GPU functions, as handles for cudaLaunchKernel.
#pragma once

#include "kernels/cuda/kernels/direct_conv.h"
#include "kernels/cuda/kernels/geometry.h"
#include "kernels/cuda/kernels/grid_sync.h"

namespace berth::kernels::cuda {

struct EntryPoint {
  const void* function = nullptr;
  Geometry grid;
};

// Each takes (K, Geometry), and those of a reduction also its scratch memory and tickets. Only a reduction with many
// sums has a `second`.
struct EntryPoints {
  EntryPoint first;
  EntryPoint second;
  size_t scratch_bytes = 0;
};

// compile_family.cuh defines it.
template <class Family>
EntryPoints family_entry_points(const Kernel& kernel);

// The kernel must be a shared one.
EntryPoints entry_points(const Kernel& kernel);
EntryPoints entry_points(const DirectConv& kernel);

// Takes no arguments and does nothing.
const void* empty_entry_point();

// Takes (unsigned turn, unsigned* out_of_turn), for one thread. Launches with the turns 0, 1, 2 and so on pass a count
// along, each after a pause. One that starts before the last has ended sets `out_of_turn`. One relay runs on a card at
// a time.
const void* relay_entry_point();

// For cudaGetSymbolAddress: unsigned[kTicketSets][kTickets], which are zero when the module is loaded.
inline constexpr int kTicketSets = 32;
const void* ticket_sets_symbol();

}  // namespace berth::kernels::cuda
