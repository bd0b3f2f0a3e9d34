#include "kernels/cuda/kernels/compile_family.cuh"

namespace berth::kernels::cuda {
namespace {

__device__ unsigned ticket_sets[kTicketSets][kTickets];

__global__ void empty() {}

__device__ unsigned relay_count;

__global__ void relay(unsigned turn, unsigned* out_of_turn) {
  // Many times what it takes to start the next kernel.
  constexpr int64_t kPauseCycles = 50000;
  wait_for_previous_kernel();
  if (turn != 0 && relay_count != turn) *out_of_turn = 1;
  for (const int64_t start = clock64(); clock64() - start < kPauseCycles;) __threadfence_block();
  relay_count = turn + 1;
}

}  // namespace

EntryPoints entry_points(const DirectConv& kernel) {
  return std::visit([](const auto& own) { return typed_entry_points(own); }, kernel);
}

const void* empty_entry_point() { return reinterpret_cast<const void*>(&empty); }

const void* relay_entry_point() { return reinterpret_cast<const void*>(&relay); }

const void* ticket_sets_symbol() { return &ticket_sets; }

}  // namespace berth::kernels::cuda
