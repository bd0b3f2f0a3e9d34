// An owned descriptor of cuDNN's backend API, with each attribute's type tag taken from its C++ type.
#pragma once

#include <cudnn.h>

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "berth/kernels/dtype.h"

namespace berth::kernels::cuda {

// The status's name, and cuDNN's account of this thread's last failure, which reading clears.
std::string dnn_failure(cudnnStatus_t status);

// Throws DeviceError unless the call succeeded. `action` completes "cuDNN cannot ...".
void check(cudnnStatus_t status, std::string_view action);

inline cudnnDataType_t dnn_type(DType floating) {
  if (floating == DType::kFloat32) return CUDNN_DATA_FLOAT;
  return floating == DType::kFloat16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

class DnnDescriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;

  explicit DnnDescriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return descriptor_.get(); }

  template <class T>
  DnnDescriptor& set(Attribute attribute, std::initializer_list<T> values) {
    return set(attribute, tag<T>(), values.size(), values.begin());
  }
  template <class T>
  DnnDescriptor& set(Attribute attribute, T value) {
    return set(attribute, tag<T>(), 1, &value);
  }
  DnnDescriptor& set(Attribute attribute, const DnnDescriptor& value);
  DnnDescriptor& set(Attribute attribute, cudnnBackendAttributeType_t type, size_t count, const void* values);

  void finalize();
  // For descriptors that cuDNN may refuse in the ordinary course of planning.
  cudnnStatus_t try_finalize() { return cudnnBackendFinalize(get()); }

  // Up to `most` values of a finalized descriptor's attribute.
  template <class T>
  std::vector<T> read(Attribute attribute, size_t most) const {
    std::vector<T> values(most);
    values.resize(read(attribute, tag<T>(), most, values.data()));
    return values;
  }
  // All of them, for an attribute that holds descriptors of the given type. `most` is for one that cuDNN does not
  // count.
  std::vector<DnnDescriptor> read_all(Attribute attribute, cudnnBackendDescriptorType_t type, size_t most = 0) const;
  DnnDescriptor read_one(Attribute attribute, cudnnBackendDescriptorType_t type) const;

 private:
  template <class T>
  static constexpr cudnnBackendAttributeType_t tag() {
    if constexpr (std::is_same_v<T, int64_t>) {
      return CUDNN_TYPE_INT64;
    } else if constexpr (std::is_same_v<T, bool>) {
      return CUDNN_TYPE_BOOLEAN;
    } else if constexpr (std::is_same_v<T, float>) {
      return CUDNN_TYPE_FLOAT;
    } else if constexpr (std::is_same_v<T, void*>) {
      return CUDNN_TYPE_VOID_PTR;
    } else if constexpr (std::is_same_v<T, cudnnHandle_t>) {
      return CUDNN_TYPE_HANDLE;
    } else if constexpr (std::is_same_v<T, cudnnDataType_t>) {
      return CUDNN_TYPE_DATA_TYPE;
    } else if constexpr (std::is_same_v<T, cudnnConvolutionMode_t>) {
      return CUDNN_TYPE_CONVOLUTION_MODE;
    } else if constexpr (std::is_same_v<T, cudnnBackendHeurMode_t>) {
      return CUDNN_TYPE_HEUR_MODE;
    } else if constexpr (std::is_same_v<T, cudnnBackendKnobType_t>) {
      return CUDNN_TYPE_KNOB_TYPE;
    } else if constexpr (std::is_same_v<T, cudnnBackendNumericalNote_t>) {
      return CUDNN_TYPE_NUMERICAL_NOTE;
    } else {
      static_assert(std::is_same_v<T, cudnnBackendBehaviorNote_t>, "cuDNN has no attribute of this type");
      return CUDNN_TYPE_BEHAVIOR_NOTE;
    }
  }

  // Returns how many values were written, or with `most` zero, how many there are.
  size_t read(Attribute attribute, cudnnBackendAttributeType_t type, size_t most, void* values) const;

  std::unique_ptr<void, decltype(&cudnnBackendDestroyDescriptor)> descriptor_;
};

}  // namespace berth::kernels::cuda
