#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace berth {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kUInt8, kInt32, kInt64, kBool };

// Whether a tensor of this dtype can serve as a mask, in which every value but zero is true.
constexpr bool is_mask(DType dtype) { return dtype == DType::kUInt8 || dtype == DType::kBool; }

constexpr size_t size_of(DType dtype) {
  if (is_mask(dtype)) return 1;
  if (dtype == DType::kInt64) return 8;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
}

constexpr bool is_floating(DType dtype) { return dtype <= DType::kFloat16; }

constexpr std::string_view to_string(DType dtype) {
  constexpr std::string_view kNames[] = {"float32", "bfloat16", "float16", "uint8", "int32", "int64", "bool"};
  return kNames[static_cast<size_t>(dtype)];
}

}  // namespace berth
