// Comparisons with the tensors that PyTorch wrote to golden/.
#pragma once

#include <gtest/gtest.h>

#include "berth/berth.h"

namespace berth::test {

inline StateDict golden(const std::string& name) {
  return load_safetensors(BERTH_SOURCE_DIR "/tests/train/golden/" + name + ".safetensors").tensors;
}

// The tensors whose names start with `prefix`, under the rest of their names.
inline StateDict under(const StateDict& all, const std::string& prefix) {
  StateDict part;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = tensor;
  }
  return part;
}

inline float distance(const Tensor& actual, const Tensor& expected) {
  EXPECT_EQ(to_string(actual.shape()), to_string(expected.shape()));
  return max(abs(cast(actual, DType::kFloat32) - expected)).item();
}

inline float relative_distance(const Tensor& actual, const Tensor& expected) {
  return distance(actual, expected) / max(abs(expected)).item();
}

}  // namespace berth::test
