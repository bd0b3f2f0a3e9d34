#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace berth {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kUInt8, kInt32 };

constexpr size_t size_of(DType dtype) {
  if (dtype == DType::kUInt8) return 1;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 4;
}

constexpr bool is_floating(DType dtype) { return dtype != DType::kUInt8 && dtype != DType::kInt32; }

constexpr std::string_view to_string(DType dtype) {
  constexpr std::string_view kNames[] = {"float32", "bfloat16", "float16", "uint8", "int32"};
  return kNames[static_cast<size_t>(dtype)];
}

}  // namespace berth
