// Lets a Row kernel pass over its row several times, and read it from memory only once on a GPU.
//
// Such a kernel lists the matrices that it gives to row_of() in `fetched()`, takes the `col` of its steps and terms as
// `auto`, and counts only whole multiples of eight columns or all of them. A GPU then keeps short rows in registers.
#pragma once

#include <array>

#include "kernels/shared/lane.h"

namespace berth::kernels {

template <class K>
concept FetchesRows = requires(const K& kernel) {
  kernel.fetched();
};

template <class ThreadGroup>
concept HoldsRows = requires {
  ThreadGroup::kVectors;
};

// A term that gives the values of one row, as they were at this call or at any time since. If the row is not `wanted`,
// the matrix may be absent, and the term must not be called.
template <class ThreadGroup>
BERTH_KERNEL auto row_of([[maybe_unused]] const ThreadGroup& group, const Matrix& matrix, int64_t row,
                         [[maybe_unused]] bool wanted = true) {
  if constexpr (HoldsRows<ThreadGroup>) {
    return group.fetch(matrix, row, wanted);
  } else {
    return [&matrix, row]<class L>(L /*lane*/, int64_t col) { return load<L>(matrix, row, col); };
  }
}

// The same term, computed only once where registers can hold it.
template <class ThreadGroup, class Term>
BERTH_KERNEL auto kept([[maybe_unused]] const ThreadGroup& group, const Term& term) {
  if constexpr (HoldsRows<ThreadGroup>) {
    return group.keep(term);
  } else {
    return term;
  }
}

}  // namespace berth::kernels
