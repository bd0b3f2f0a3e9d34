#include "kernels/cuda/kernels/launch.h"

#include <fmt/core.h>

#include <mutex>
#include <set>
#include <utility>

#include "kernels/cuda/device/status.h"
#include "kernels/cuda/route.h"

namespace berth::kernels::cuda {
namespace {

// A card's tickets belong to the process, which may open the card more than once.
struct TakenTickets {
  std::mutex mutex;
  std::set<const unsigned*> sets;
};

TakenTickets& taken_tickets() {
  static auto& taken = *new TakenTickets;  // Never destroyed: back ends may end at exit.
  return taken;
}

}  // namespace

void start_kernel(const void* function, dim3 grid, dim3 block, size_t shared_bytes, void** arguments,
                  LaunchStream& stream) {
  if (!std::exchange(stream.ends_with_own_kernel, true) || !stream.launches_dependently) {
    return check(cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream.handle), "launch a kernel");
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, shared_bytes, stream.handle, &early, 1};
  check(cudaLaunchKernelExC(&config, function, arguments), "launch a kernel");
}

OwnKernels::OwnKernels(cudaStream_t stream) {
  Geometry one_thread{.row_blocks = 1, .unit_blocks = 1};
  void* arguments[] = {nullptr, &one_thread};
  LaunchStream plain{stream};
  start_kernel(empty_entry_point(), dim3(1), dim3(1), 0, arguments, plain);
  check(cudaStreamSynchronize(stream), "finish the GPU's work");
  void* sets = nullptr;
  check(cudaGetSymbolAddress(&sets, ticket_sets_symbol()), "find the kernels' counters");
  ticket_sets_ = static_cast<unsigned*>(sets);
}

OwnKernels::~OwnKernels() {
  const std::lock_guard lock(taken_tickets().mutex);
  for (const auto& [stream, set] : tickets_) taken_tickets().sets.erase(set);
}

void OwnKernels::launch(const EntryPoints& functions, const void* arguments, std::span<std::byte> scratch,
                        LaunchStream& stream) {
  require_scratch(functions.scratch_bytes, scratch);
  void* partials = scratch.data();
  unsigned* counters = functions.scratch_bytes > 0 ? tickets(stream.handle) : nullptr;
  for (auto [function, grid] : {functions.first, functions.second}) {
    if (grid.empty()) continue;
    // CUDA copies as many of these as the function takes.
    void* all[] = {const_cast<void*>(arguments), &grid, &partials, &counters};
    start_kernel(function, dim3(grid.row_blocks, grid.unit_blocks), dim3(grid.tile_units, grid.tile_rows), 0, all,
                 stream);
  }
}

unsigned* OwnKernels::tickets(cudaStream_t stream) {
  TakenTickets& taken = taken_tickets();
  const std::lock_guard lock(taken.mutex);
  if (const auto found = tickets_.find(stream); found != tickets_.end()) return found->second;
  for (ptrdiff_t i = 0; i < kTicketSets; ++i) {
    unsigned* set = ticket_sets_ + i * kTickets;
    if (taken.sets.insert(set).second) return tickets_[stream] = set;
  }
  throw DeviceError(fmt::format("Berth runs kernels on at most {} streams of a GPU", kTicketSets));
}

}  // namespace berth::kernels::cuda
