// The GPU functions of Map, Row, Indexed and Reduce kernels. Each source that includes this compiles those that it
// names.
#pragma once

#include "kernels/cuda/kernels/entry_points.h"
#include "kernels/cuda/kernels/held_rows.h"
#include "kernels/cuda/kernels/packed.h"
#include "kernels/cuda/kernels/thread_bodies.h"

#define BERTH_COMPILE_FAMILY(Family)                                                                            \
  template berth::kernels::cuda::EntryPoints berth::kernels::cuda::family_entry_points<berth::kernels::Family>( \
      const Kernel&);

namespace berth::kernels {
struct LayerNormDataGradient;
struct NormApply;
}  // namespace berth::kernels

namespace berth::kernels::cuda {

// Every GPU function makes one before it does anything else.
struct GpuThread {
  __device__ explicit GpuThread(float* memory = nullptr)
      : unit(threadIdx.x), row(threadIdx.y), unit_block(blockIdx.y), row_block(blockIdx.x), shared(memory) {
    wait_for_previous_kernel();
  }

  BERTH_KERNEL void barrier() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }

  int unit;
  int row;
  int unit_block;
  int row_block;
  float* shared;
};

// How many blocks a multiprocessor must have the registers for. Zero leaves it to the compiler, which takes few for a
// kernel of any layout. Two is what the geometry's waves count on.
template <class K, class Layout>
constexpr int kResidentBlocks = std::is_same_v<Layout, AnyLayout> ? 0 : 2;
template <DType kDtype>
constexpr int kResidentBlocks<NormApply, Stored<kDtype>> = kDtype == DType::kFloat32 ? 2 : 3;
template <int kStride, DType kDtype>
constexpr int kResidentBlocks<DepthwiseWeightGradient<kStride>, Stored<kDtype>> = 1;

// __grid_constant__ lets a kernel index the arrays among its arguments without copying them for each thread.
#define BERTH_ENTRY_POINT(name, ...)                                                \
  template <class K, class Layout = AnyLayout>                                      \
  __global__ void __launch_bounds__(kMaxBlockThreads, (kResidentBlocks<K, Layout>)) \
      name(const __grid_constant__ K kernel, __VA_ARGS__)

BERTH_ENTRY_POINT(map, Geometry grid) { map_body<Layout>(kernel, grid, GpuThread()); }

BERTH_ENTRY_POINT(rows, Geometry grid) {
  __shared__ alignas(uint64_t) float shared[kRowFloats];
  row_body(kernel, grid, GpuThread(shared));
}

// As kResidentBlocks. A layer norm's gradient keeps two rows in float32, whatever it has fetched.
template <class K, bool kOnly16Bits>
constexpr int kHeldBlocks = kOnly16Bits && !std::is_same_v<K, LayerNormDataGradient> ? 3 : 2;

template <class K, bool kOnly16Bits>
__global__ void __launch_bounds__(kMaxBlockThreads, (kHeldBlocks<K, kOnly16Bits>))
    held_rows(const __grid_constant__ K kernel, Geometry grid) {
  __shared__ float shared[kMaxBlockThreads / kWarpThreads];
  held_row_body<kOnly16Bits>(kernel, grid, GpuThread(shared));
}

// These many blocks keep enough loads in flight while some of them compute.
template <class K, class Layout>
__global__ void __launch_bounds__(kMaxBlockThreads, Packed<K>::kInputs == 1 ? 4 : 3)
    packed(const __grid_constant__ K kernel, Geometry grid) {
  packed_body<Layout>(kernel, grid, GpuThread());
}

BERTH_ENTRY_POINT(indexed, Geometry grid) { indexed_body(kernel, grid, GpuThread()); }

BERTH_ENTRY_POINT(sums, Geometry grid, float* partials, unsigned* tickets) {
  __shared__ float shared[kSumsFloats<K>];
  sums_body<Layout>(kernel, grid, partials, tickets, GpuThread(shared));
}

BERTH_ENTRY_POINT(partial_sums, Geometry grid, float* partials) {
  __shared__ float shared[kPartialSumsFloats<K>];
  partial_sums_body<Layout>(kernel, grid, partials, GpuThread(shared));
}

BERTH_ENTRY_POINT(total_sums, Geometry grid, float* partials) {
  __shared__ float shared[kTotalSumsFloats<K>];
  total_sums_body(kernel, grid, partials, GpuThread(shared));
}

template <class K>
EntryPoints typed_entry_points(const K& kernel) {
  if constexpr (CanBePacked<K>) {
    const auto function = [](auto layout) { return reinterpret_cast<const void*>(&packed<K, decltype(layout)>); };
    if (is_packed(kernel)) return {{with_16_bits(Packed<K>::out(kernel).dtype, function), packed_geometry(kernel)}};
  } else if constexpr (FetchesRows<K>) {
    const auto function = has_only_16_bits(kernel) ? &held_rows<K, true> : &held_rows<K, false>;
    if (can_hold_rows(kernel)) return {{reinterpret_cast<const void*>(function), held_row_geometry(kernel)}};
  }
  if constexpr (std::is_base_of_v<MapKernel, K>) {
    const auto function = [](auto layout) { return reinterpret_cast<const void*>(&map<K, decltype(layout)>); };
    return {{with_layout(kernel, function), map_geometry(kernel)}};
  } else if constexpr (std::is_base_of_v<RowKernel, K>) {
    return {{reinterpret_cast<const void*>(&rows<K>), row_geometry(kernel)}};
  } else if constexpr (std::is_base_of_v<IndexedKernel, K>) {
    return {{reinterpret_cast<const void*>(&indexed<K>), indexed_geometry(kernel)}};
  } else if constexpr (sums_in_one_launch(K::kSums)) {
    const auto function = [](auto layout) { return reinterpret_cast<const void*>(&sums<K, decltype(layout)>); };
    const ReduceGeometry grids = reduce_geometry(kernel, K::kSums);
    return {{with_layout(kernel, function), grids.partial}, {}, grids.scratch_bytes};
  } else {
    const auto function = [](auto layout) { return reinterpret_cast<const void*>(&partial_sums<K, decltype(layout)>); };
    const ReduceGeometry grids = reduce_geometry(kernel, K::kSums);
    return {{with_layout(kernel, function), grids.partial},
            {reinterpret_cast<const void*>(&total_sums<K>), grids.total},
            grids.scratch_bytes};
  }
}

template <class Family>
EntryPoints family_entry_points(const Kernel& kernel) {
  return kernel.visit<Family>([](const auto& arguments) { return typed_entry_points(arguments); });
}

}  // namespace berth::kernels::cuda
