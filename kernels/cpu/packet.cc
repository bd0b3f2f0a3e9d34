#include "packet.h"

namespace berth::kernels::cpu {
namespace {

template <class T>
using Lanes = Eigen::Map<Eigen::Array<T, kRegisterWidth, 1>>;

// Calls function(lanes), with the elements at `index` in their own type.
template <class Function>
void with_lanes(Buffer buffer, int64_t index, const Function& function) {
  void* data = advance(buffer, index).data;
  if (buffer.dtype == DType::kBFloat16) {
    function(Lanes<Eigen::bfloat16>(static_cast<Eigen::bfloat16*>(data)));
  } else {
    function(Lanes<Eigen::half>(static_cast<Eigen::half*>(data)));
  }
}

}  // namespace

Register load_converted(void* data, DType dtype, int64_t index) {
  const Buffer from{data, dtype};
  float values[kRegisterWidth];
  if (is_floating(from.dtype)) {
    with_lanes(from, index, [&](const auto& lanes) { Lanes<float>{values} = lanes.template cast<float>(); });
  } else if (from.dtype == DType::kUInt8) {
    Lanes<float>{values} = Lanes<uint8_t>(static_cast<uint8_t*>(from.data) + index).cast<float>();
  } else {
    for (int i = 0; i < kRegisterWidth; ++i) values[i] = load<float>(from, index + i);
  }
  return simd::ploadu<Register>(values);
}

void store_converted(void* data, DType dtype, int64_t index, Register value) {
  const Buffer to{data, dtype};
  if (!is_floating(to.dtype)) {
    for (int i = 0; i < kRegisterWidth; ++i) store(to, index + i, value[i]);
    return;
  }
  float values[kRegisterWidth];
  simd::pstoreu(values, value);
  with_lanes(to, index,
             [&](auto lanes) { lanes = Lanes<float>(values).template cast<typename decltype(lanes)::Scalar>(); });
}

Packet load_few(void* data, DType dtype, int64_t index, int64_t count) {
  const Buffer from{data, dtype};
  float values[Packet::kWidth] = {};
  for (int i = 0; i < count; ++i) values[i] = load<float>(from, index + i);
  return load<Packet>(values, 0);
}

void store_few(void* data, DType dtype, int64_t index, Packet value, int64_t count) {
  const Buffer to{data, dtype};
  for (int i = 0; i < count; ++i) store(to, index + i, value.part[0][i]);
}

}  // namespace berth::kernels::cpu
