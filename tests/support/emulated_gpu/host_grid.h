// Runs the GPU's thread bodies on the host, over the grid that a launch would have.
#pragma once

#include <functional>
#include <vector>

#include "kernels/cuda/kernels/direct_conv.h"
#include "kernels/cuda/kernels/held_rows.h"
#include "kernels/cuda/kernels/packed.h"
#include "kernels/cuda/kernels/thread_bodies.h"
#include "kernels/cuda/route.h"
#include "tests/support/emulated_gpu/order.h"

namespace berth::kernels::cuda {

struct HostThread {
  int unit = 0;
  int row = 0;
  int unit_block = 0;
  int row_block = 0;
  float* shared = nullptr;

  void barrier() const;
};

// Shared memory starts as NaN. Fails the test if the grid is beyond CUDA's limits, or if only some of a block's threads
// reach a barrier.
void run_grid(const Geometry& grid, Order order, int shared_floats, const std::function<void(const HostThread&)>& body);

template <class K>
void run_map(const K& kernel, const Geometry& grid) {
  with_layout(kernel, [&]<class Layout>(Layout /*layout*/) {
    run_grid(grid, Order::kAscending, 0, [&](const HostThread& thread) { map_body<Layout>(kernel, grid, thread); });
  });
}

template <class K>
void run_map(const K& kernel) {
  run_map(kernel, map_geometry(kernel));
}

// A team of one reaches no barrier, and so needs no fiber.
template <class K>
void run_rows(const K& kernel, const Geometry& grid, Order order) {
  run_grid(grid, order, grid.tile_units > 1 ? kRowFloats : 0,
           [&](const HostThread& thread) { row_body(kernel, grid, thread); });
}

template <class K>
void run_held_rows(const K& kernel, Order order) {
  const Geometry grid = held_row_geometry(kernel);
  run_grid(grid, order, kRowFloats, [&](const HostThread& thread) {
    has_only_16_bits(kernel) ? held_row_body<true>(kernel, grid, thread) : held_row_body<false>(kernel, grid, thread);
  });
}

template <class K>
void run_packed(const K& kernel, const Geometry& grid) {
  with_16_bits(Packed<K>::out(kernel).dtype, [&]<class Layout>(Layout /*layout*/) {
    run_grid(grid, Order::kAscending, 0, [&](const HostThread& thread) { packed_body<Layout>(kernel, grid, thread); });
  });
}

template <class K>
void run_indexed(const K& kernel, const Geometry& grid) {
  run_grid(grid, Order::kAscending, 0, [&](const HostThread& thread) { indexed_body(kernel, grid, thread); });
}

template <class K>
void run_reduce(const K& kernel, const ReduceGeometry& grids, Order order, float* partials) {
  with_layout(kernel, [&]<class Layout>(Layout /*layout*/) {
    if constexpr (sums_in_one_launch(K::kSums)) {
      run_grid(grids.partial, order, kSumsFloats<K>, [&](const HostThread& thread) {
        sums_body<Layout>(kernel, grids.partial, partials, host_tickets(), thread);
      });
    } else {
      run_grid(grids.partial, order, kPartialSumsFloats<K>,
               [&](const HostThread& thread) { partial_sums_body<Layout>(kernel, grids.partial, partials, thread); });
      run_grid(grids.total, order, kTotalSumsFloats<K>,
               [&](const HostThread& thread) { total_sums_body(kernel, grids.total, partials, thread); });
    }
  });
}

// Runs any kernel but a tuned one, as a launch would.
template <class K>
void run_own(const K& kernel, void* scratch) {
  if constexpr (CanBePacked<K>) {
    if (is_packed(kernel)) return run_packed(kernel, packed_geometry(kernel));
  } else if constexpr (FetchesRows<K>) {
    if (can_hold_rows(kernel)) return run_held_rows(kernel, Order::kDescending);
  }
  if constexpr (std::is_base_of_v<ReduceKernel, K>) {
    run_reduce(kernel, reduce_geometry(kernel, K::kSums), Order::kDescending, static_cast<float*>(scratch));
  } else if constexpr (std::is_base_of_v<MapKernel, K>) {
    run_map(kernel);
  } else if constexpr (std::is_base_of_v<RowKernel, K>) {
    run_rows(kernel, row_geometry(kernel), Order::kDescending);
  } else {
    run_indexed(kernel, indexed_geometry(kernel));
  }
}

// compile_family.h defines it.
template <class Family>
void emulate_family(const Kernel& kernel, void* scratch);

// As run_own(), without compiling the kernel again.
void run_shared(const Kernel& kernel, void* scratch = nullptr);
void run_direct(const DirectConv& kernel, void* scratch);

// Runs Berth's own steps of a route on the host. Subclasses stand in for the libraries.
class HostExecutor : public Executor {
 public:
  using Executor::run;

  void run_shared(const Kernel& kernel, std::span<std::byte> scratch) override;
  void run(const DirectConv& kernel, std::span<std::byte> scratch) override;
  void run(const FusedCall& call, std::span<std::byte> scratch) override;
};

// Host memory that stands for a matrix on the device. What lies around and between its rows is checked on destruction.
class HostMatrix {
 public:
  // The first element is `offset` elements past an aligned address. Values are small multiples of 1/4, which every
  // floating dtype holds exactly, or for integers the multiples themselves.
  HostMatrix(int64_t rows, int64_t cols, DType dtype = DType::kFloat32, int64_t padding = 0, int64_t offset = 0);
  ~HostMatrix();
  HostMatrix(const HostMatrix&) = delete;

  const Matrix& matrix() const { return matrix_; }
  Buffer buffer() const { return matrix_.buffer; }
  float* floats() const { return static_cast<float*>(matrix_.buffer.data); }
  Strided strided() const { return {.buffer = matrix_.buffer, .row_strides = {matrix_.pitch}}; }

  float at(int64_t row, int64_t col) const { return load<float>(matrix_, row, col); }
  void set(int64_t row, int64_t col, float value) { kernels::store(matrix_, row, col, value); }
  // Row by row.
  std::vector<float> values() const;

 private:
  int64_t rows_;
  int64_t cols_;
  std::vector<unsigned char> bytes_;
  Matrix matrix_;
};

// The nearest value that the dtype holds.
float rounded(float value, DType dtype);

}  // namespace berth::kernels::cuda
