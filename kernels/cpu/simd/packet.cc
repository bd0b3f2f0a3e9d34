#include "kernels/cpu/simd/packet.h"

namespace berth::kernels::cpu {
namespace {

template <class T>
using Lanes = Eigen::Map<Eigen::Array<T, kRegisterWidth, 1>>;

#ifdef __AVX512F__
// The bytes of fewer values than a packet has.
__mmask64 first_bytes(DType dtype, int64_t count) {
  return count > 0 ? (uint64_t{1} << count * size_of(dtype)) - 1 : 0;
}
#endif

}  // namespace

void load_converted(void* data, DType dtype, int64_t index, Register* values, int count) {
  for (int i = 0; i < count; ++i, index += kRegisterWidth) {
    if (dtype == DType::kUInt8) {
      values[i] = load_bytes(data, index);
    } else if (dtype == DType::kInt32) {
      Integers integers;
      std::memcpy(&integers, static_cast<int32_t*>(data) + index, sizeof integers);
      values[i] = __builtin_convertvector(integers, Register);
    } else if (dtype == DType::kInt64) {
      float floats[kRegisterWidth];
      Lanes<float>{floats} = Lanes<int64_t>(static_cast<int64_t*>(data) + index).cast<float>();
      values[i] = simd::ploadu<Register>(floats);
    } else {
      float floats[kRegisterWidth];
      Lanes<float>{floats} = Lanes<Eigen::half>(static_cast<Eigen::half*>(data) + index).cast<float>();
      values[i] = simd::ploadu<Register>(floats);
    }
  }
}

void store_converted(void* data, DType dtype, int64_t index, const Register* values, int count) {
  for (int i = 0; i < count; ++i, index += kRegisterWidth) {
    if (dtype == DType::kUInt8) {
      store_bytes(data, index, values[i]);
    } else if (!is_floating(dtype)) {
      for (int lane = 0; lane < kRegisterWidth; ++lane) store(Buffer{data, dtype}, index + lane, values[i][lane]);
    } else {
      float floats[kRegisterWidth];
      simd::pstoreu(floats, values[i]);
      Lanes<Eigen::half>(static_cast<Eigen::half*>(data) + index) = Lanes<float>(floats).cast<Eigen::half>();
    }
  }
}

Packet load_few(void* data, DType dtype, int64_t index, int64_t count) {
#ifdef __AVX512F__
  if (dtype == DType::kFloat32 || dtype == DType::kBFloat16) {
    const __m512i bytes = _mm512_maskz_loadu_epi8(first_bytes(dtype, count), advance({data, dtype}, index).data);
    return Packet::load({const_cast<__m512i*>(&bytes), dtype}, 0);
  }
#endif
  const Buffer from{data, dtype};
  float values[Packet::kWidth] = {};
  for (int i = 0; i < count; ++i) values[i] = load<float>(from, index + i);
  return load<Packet>(values, 0);
}

void store_few(void* data, DType dtype, int64_t index, Packet value, int64_t count) {
#ifdef __AVX512F__
  if (dtype == DType::kFloat32 || dtype == DType::kBFloat16) {
    __m512i bytes{};
    store(Buffer{&bytes, dtype}, 0, value);
    return _mm512_mask_storeu_epi8(advance({data, dtype}, index).data, first_bytes(dtype, count), bytes);
  }
#endif
  const Buffer to{data, dtype};
  for (int i = 0; i < count; ++i) store(to, index + i, value.part[0][i]);
}

}  // namespace berth::kernels::cpu
