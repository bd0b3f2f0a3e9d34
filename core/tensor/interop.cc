#include "berth/core/interop.h"

#include <dlpack/dlpack.h>

#include "berth/placement/devices.h"
#include "core/op.h"
#include "placement/registry.h"
#include "runtime/launch.h"

namespace berth {
namespace {

constexpr uint8_t kBoolCode = 6;  // kDLBool, which DLPack has from version 0.8.

constexpr std::pair<DType, uint8_t> kTypeCodes[] = {
    {DType::kFloat32, kDLFloat}, {DType::kBFloat16, kDLBfloat}, {DType::kFloat16, kDLFloat}, {DType::kUInt8, kDLUInt},
    {DType::kInt32, kDLInt},     {DType::kInt64, kDLInt},       {DType::kBool, kBoolCode}};

// From the first element to the end of the last.
size_t extent(const Op& op, const Shape& shape, const Shape& strides, DType dtype) {
  op.require(
      strides.rank() == shape.rank() && std::all_of(strides.begin(), strides.end(), [](int64_t s) { return s >= 0; }),
      "got strides {} for shape {}, expected one for each axis and none negative", strides, shape);
  if (shape.numel() == 0) return 0;
  double elements = 1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    elements += static_cast<double>(shape[axis] - 1) * static_cast<double>(strides[axis]);
  }
  op.require(elements < 0x1p50, "shape {} with strides {} spans more memory than exists", shape, strides);
  return static_cast<size_t>(elements) * size_of(dtype);
}

Tensor wrapped(std::string_view function, void* data, const Shape& shape, DType dtype, const WrapOptions& options) {
  const Op op(function, options.device ? *options.device : Device("cpu"));
  op.require(data != nullptr || shape.numel() == 0, "the address is null, for shape {}", shape);
  op.require(reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0,
             "the address is not a multiple of {}, as {} needs", size_of(dtype), dtype);
  const Shape strides = options.strides ? *options.strides : packed_strides(shape);
  auto storage = std::make_shared<Storage>(op.device(), data, extent(op, shape, strides, dtype), options.owner);
  return Tensor(std::make_shared<TensorImpl>(std::move(storage), 0, shape, strides, dtype));
}

DType dtype_of(const DLDataType& type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  throw InvalidArgument(
      fmt::format("from_dlpack: got type code {} with {} bits and {} lanes, expected float32, bfloat16, float16, "
                  "uint8, int32, int64 or bool",
                  type.code, type.bits, type.lanes));
}

Device device_of(const DLDevice& place) {
  if (place.device_type == kDLCPU || place.device_type == kDLCUDAHost) return Device("cpu");
  if (place.device_type != kDLCUDA) {
    throw InvalidArgument(fmt::format("from_dlpack: got device type {}, expected the CPU's or CUDA's",
                                      static_cast<int>(place.device_type)));
  }
  for (const Device& device : list_logical_devices("GPU")) {
    if (device.physical_index() == place.device_id) return device;
  }
  throw DeviceError(
      fmt::format("from_dlpack: the tensor is on CUDA device {}, which is not among Berth's GPUs", place.device_id));
}

struct Exported {
  Tensor tensor;
  Shape shape;
  Shape strides;
  DLManagedTensor managed;
};

}  // namespace

Tensor wrap(void* data, const Shape& shape, DType dtype, const WrapOptions& options) {
  return wrapped("wrap", data, shape, dtype, options);
}

void* address_of(const Tensor& tensor, Access access) {
  will_use(tensor, Need::kAddress);
  tensor.device().synchronize();
  tensor.impl().storage->take_address();
  if (access == Access::kWrite) tensor.impl().storage->expose();
  return queued_address_of(tensor, access);
}

void* queued_address_of(const Tensor& tensor, Access access) {
  if (tensor.device().is_dry_run()) throw DeviceError("a tensor of a dry run has no memory to read or write");
  tensor.impl().storage->deferred().is_forbidden = true;
  will_use(tensor, Need::kAddress);
  tensor.device().state().issue_held();
  if (access == Access::kWrite) note_write(tensor);
  return buffer(tensor).data;
}

void* host_address_of(const Tensor& tensor, Access access, DType dtype) {
  const Op op("elements", tensor.device());
  op.require(tensor.device().type() == "CPU", "the tensor is on {}, expected a CPU", tensor.device().name());
  op.require(tensor.dtype() == dtype, "the tensor is {}, expected {}", tensor, dtype);
  op.require(tensor.is_contiguous(), "the tensor has strides {}, expected a contiguous one", tensor.strides());
  return address_of(tensor, access);
}

Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) throw InvalidArgument("from_dlpack: got a null pointer");
  const DLTensor& from = managed->dl_tensor;
  if (from.ndim < 0 || from.ndim > Shape::kMaxRank) {
    throw InvalidArgument(fmt::format("from_dlpack: got {} axes, expected at most {}", from.ndim, Shape::kMaxRank));
  }
  const auto axes = [&](const int64_t* sizes) { return Shape(std::span(sizes, from.ndim)); };
  // Empty until nothing can fail any more.
  const auto owner =
      std::make_shared<std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)>>(nullptr, managed->deleter);
  Tensor result = wrapped("from_dlpack", static_cast<std::byte*>(from.data) + from.byte_offset, axes(from.shape),
                          dtype_of(from.dtype),
                          {.strides = from.strides != nullptr ? std::optional(axes(from.strides)) : std::nullopt,
                           .device = device_of(from.device),
                           .owner = owner});
  if (managed->deleter != nullptr) owner->reset(managed);
  return result;
}

DLManagedTensor* to_dlpack(const Tensor& tensor) {
  const Device& device = tensor.device();
  Op("to_dlpack", device)
      .require(device.type() == "CPU" || device.type() == "GPU", "the tensor is on {}, expected a CPU or a GPU",
               device.name());
  const auto* type = std::find_if(std::begin(kTypeCodes), std::end(kTypeCodes),
                                  [&](const auto& entry) { return entry.first == tensor.dtype(); });
  const DLTensor described{
      .data = address_of(tensor, Access::kRead),
      .device = device.type() == "GPU" ? DLDevice{kDLCUDA, device.physical_index()} : DLDevice{kDLCPU, 0},
      .ndim = tensor.rank(),
      .dtype = {static_cast<uint8_t>(type->second), static_cast<uint8_t>(8 * size_of(tensor.dtype())), 1}};
  tensor.impl().storage->expose();
  auto* exported = new Exported{internal_view(tensor), tensor.shape(), tensor.strides(), {described}};
  exported->managed.dl_tensor.shape = &exported->shape[0];
  exported->managed.dl_tensor.strides = &exported->strides[0];
  exported->managed.manager_ctx = exported;
  exported->managed.deleter = [](DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); };
  return &exported->managed;
}

void upload(const Tensor& destination, std::span<const std::byte> bytes) {
  if (!destination.is_contiguous() || bytes.size() > destination.numel() * size_of(destination.dtype())) {
    throw InvalidArgument(
        fmt::format("upload: got {} bytes for {} elements of {}, expected a contiguous tensor that holds them",
                    bytes.size(), destination.numel(), to_string(destination.dtype())));
  }
  runtime::upload(destination.device(), queued_address_of(destination, Access::kWrite), bytes.data(), bytes.size());
}

}  // namespace berth
