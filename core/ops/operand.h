// Turns the number that an Operand may hold into a tensor.
#pragma once

#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "core/op.h"

namespace berth {

// False of a uint64_t that int64 cannot hold.
inline bool is_exact_integer(const Operand& operand) {
  return operand.is_integer && (operand.number < 0) == (operand.integer < 0);
}

inline Tensor scalar_of(const Device& device, const Operand& number, DType dtype) {
  Tensor result = allocate(device, {}, dtype);
  is_exact_integer(number) ? fill_integer(result, number.integer) : fill(result, number.number);
  return result;
}

// On the op's device, and in `dtype`. The conversion of a tensor is recorded.
inline Tensor operand_as(const Op& op, const Operand& operand, DType dtype) {
  if (operand.tensor == nullptr) return scalar_of(op.device(), operand, dtype);
  op.require(operand.tensor->defined(), "got an undefined tensor");
  return to(cast(*operand.tensor, dtype), op.device());
}

}  // namespace berth
