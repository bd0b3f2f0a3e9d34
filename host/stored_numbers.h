// Numbers in weight files whose type no Tensor has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace berth {

// Converts one stored number, which need not be aligned, to the type that it is loaded as. False if it is an integer
// that does not fit.
using NumberConversion = bool (*)(const std::byte* from, std::byte* to);

template <class Stored, class Loaded>
bool convert_stored_number(const std::byte* from, std::byte* to) {
  Stored stored;
  std::memcpy(&stored, from, sizeof stored);
  const auto value = static_cast<Loaded>(stored);
  std::memcpy(to, &value, sizeof value);
  if constexpr (std::is_integral_v<Stored>) {
    return std::in_range<Loaded>(stored);
  } else {
    return true;
  }
}

}  // namespace berth
