#include "berth/core/host_tensor.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "core/op.h"
#include "runtime/launch.h"

namespace berth {
namespace {

// Copying this many more bytes takes less time than starting another copy.
constexpr int64_t kWidestGap = 64 << 10;

// Taking a fault for each small page would cost several times as much as the copy that fills them.
std::shared_ptr<std::byte[]> host_memory(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const std::align_val_t alignment{bytes >= kHugePage ? kHugePage : alignof(std::max_align_t)};
  auto* memory = static_cast<std::byte*>(::operator new(bytes, alignment));
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [alignment](std::byte* freed) { ::operator delete(freed, alignment); }};
}

// Strides are in bytes.
struct Axis {
  int64_t size;
  int64_t stride;
};

// As few as visit the elements in the same order, and at least one.
std::vector<Axis> merged_axes(const Shape& shape, const Shape& strides, int64_t element_bytes) {
  std::vector<Axis> axes{{1, element_bytes}};
  for (int i = 0; i < shape.rank(); ++i) {
    const Axis axis{shape[i], strides[i] * element_bytes};
    if (axis.size == 1) continue;
    if (axes.back().size == 1 || axes.back().stride == axis.size * axis.stride) {
      axes.back() = {axes.back().size * axis.size, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Gives the end of what it wrote.
template <int64_t kBytes>
std::byte* gather(std::byte* to, const std::byte* from, std::span<const Axis> axes) {
  const auto [size, stride] = axes.front();
  if (axes.size() > 1) {
    for (int64_t i = 0; i < size; ++i) to = gather<kBytes>(to, from + i * stride, axes.subspan(1));
    return to;
  }
  if (stride == kBytes) return std::copy_n(from, size * kBytes, to);
  for (int64_t i = 0; i < size; ++i) std::memcpy(to + i * kBytes, from + i * stride, kBytes);
  return to + size * kBytes;
}

}  // namespace

void HostTensor::read(std::span<std::byte> destination) const {
  const auto element_bytes = static_cast<int64_t>(size_of(dtype_));
  if (std::ssize(destination) != numel() * element_bytes) {
    throw InvalidArgument(fmt::format("read: the destination has {} bytes, expected {} for {} {}", destination.size(),
                                      numel() * element_bytes, dtype_, shape_));
  }
  if (destination.empty()) return;
  const auto copy = element_bytes == 8   ? gather<8>
                    : element_bytes == 4 ? gather<4>
                    : element_bytes == 2 ? gather<2>
                                         : gather<1>;
  copy(destination.data(), memory_.get() + offset_, merged_axes(shape_, strides_, element_bytes));
}

std::vector<HostTensor> copy_to_host(std::span<const Tensor> tensors, HostCopy copy) {
  struct Part {
    const Storage* storage;
    Footprint bytes;
    HostTensor* copy;
  };
  std::vector<HostTensor> copies(tensors.size());
  std::vector<Part> parts;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    will_use(tensor, Need::kAddress);
    copies[i].shape_ = tensor.shape();
    copies[i].strides_ = tensor.strides();
    copies[i].dtype_ = tensor.dtype();
    if (tensor.numel() == 0) continue;
    const std::shared_ptr<Storage>& storage = tensor.impl().storage;
    if (copy == HostCopy::kAvoid && storage->device().type() == "CPU" && !storage->device().is_dry_run()) {
      storage->device().synchronize();
      copies[i].memory_ = {storage, storage->data()};
      copies[i].offset_ = footprint(tensor).begin;
    } else {
      parts.push_back({storage.get(), footprint(tensor), &copies[i]});
    }
  }
  std::sort(parts.begin(), parts.end(), [](const Part& a, const Part& b) {
    return a.storage != b.storage ? std::less()(a.storage, b.storage) : a.bytes.begin < b.bytes.begin;
  });

  for (auto first = parts.begin(), last = first; first != parts.end(); first = last) {
    const Storage& storage = *first->storage;
    const int64_t begin = first->bytes.begin;
    int64_t end = begin;
    for (; last != parts.end() && last->storage == &storage && last->bytes.begin <= end + kWidestGap; ++last) {
      end = std::max(end, last->bytes.end);
    }
    const Op op("copy_to_host", storage.device());
    const std::shared_ptr<std::byte[]> memory = host_memory(end - begin);
    runtime::download(storage.device(), memory.get(), storage.data() + begin, end - begin);
    for (const Part& part : std::span(first, last)) {
      part.copy->memory_ = memory;
      part.copy->offset_ = part.bytes.begin - begin;
    }
  }
  return copies;
}

}  // namespace berth
