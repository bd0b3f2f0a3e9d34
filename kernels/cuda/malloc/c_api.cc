#include "berth/allocator/c_api.h"

#include "kernels/cuda/malloc/heap.h"

namespace berth::kernels::cuda {
namespace {

thread_local std::string last_error;

}  // namespace

berth_status status_of(const std::function<void()>& call) noexcept {
  const auto fail = [](berth_status status, const std::exception& error) {
    last_error = error.what();
    return status;
  };
  try {
    call();
    return BERTH_OK;
  } catch (const OutOfMemory& error) {
    return fail(BERTH_OUT_OF_MEMORY, error);
  } catch (const InvalidArgument& error) {
    return fail(BERTH_INVALID_ARGUMENT, error);
  } catch (const DeviceError& error) {
    return fail(BERTH_DEVICE_ERROR, error);
  } catch (const std::exception& error) {
    return fail(BERTH_FAILED, error);
  }
}

}  // namespace berth::kernels::cuda

using berth::kernels::cuda::Heap;
using berth::kernels::cuda::status_of;

const char* berth_last_error() { return berth::kernels::cuda::last_error.c_str(); }

berth_status berth_configure_memory(double memory_fraction, const char* memory_limit, bool allow_growth) {
  return status_of([&] {
    const size_t limit = memory_limit != nullptr ? berth::parse_bytes(memory_limit) : SIZE_MAX;
    Heap::of_process().configure({memory_fraction, limit, allow_growth});
  });
}

berth_status berth_malloc(void** pointer, size_t bytes, int device, void* stream) {
  return status_of([&] {
    if (pointer == nullptr) throw berth::InvalidArgument("berth_malloc: pointer is null");
    *pointer = nullptr;
    *pointer = Heap::of_process().allocate(bytes, device, static_cast<cudaStream_t>(stream));
  });
}

berth_status berth_free(void* pointer) {
  return status_of([&] { Heap::of_process().deallocate(pointer); });
}

berth_status berth_record_stream(void* pointer, void* stream) {
  return status_of([&] { Heap::of_process().record_stream(pointer, static_cast<cudaStream_t>(stream)); });
}

berth_status berth_empty_cache() {
  return status_of([] { Heap::of_process().empty_cache(); });
}

berth_status berth_begin_graph_pool(int device, berth_pool_id id, bool (*covers)(void*, void*), void* context) {
  return status_of([&] {
    if (covers == nullptr) throw berth::InvalidArgument("berth_begin_graph_pool: covers is null");
    Heap::of_process().begin_pool(device, {id.high, id.low},
                                  [covers, context](cudaStream_t stream) { return covers(stream, context); });
  });
}

berth_status berth_end_graph_pool(int device, berth_pool_id id) {
  return status_of([&] { Heap::of_process().end_pool(device, {id.high, id.low}); });
}

berth_status berth_release_graph_pool(int device, berth_pool_id id) {
  return status_of([&] { Heap::of_process().release_pool(device, {id.high, id.low}); });
}

berth_status berth_get_memory_stats(int device, berth_memory_stats* stats) {
  return status_of([&] {
    if (stats == nullptr) throw berth::InvalidArgument("berth_get_memory_stats: stats is null");
    const berth::AllocatorStats all = Heap::of_process().stats(device);
    *stats = {all.in_use, all.peak_in_use, all.reserved, all.peak_reserved, all.outside, all.limit};
  });
}

berth_status berth_reset_peak_stats(int device) {
  return status_of([&] { Heap::of_process().reset_peaks(device); });
}
