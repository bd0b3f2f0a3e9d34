// How a kernel crosses the seam to a back end.
//
// Kernels come in families, each listed at the end of its own header. An op includes the headers of the kernels that it
// launches, and a back end compiles a few families at a time (kernels/families.cmake), so no source sees them all.
#pragma once

#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <typeinfo>

#include "kernels/shared/operands.h"
#include "kernels/shared/type_list.h"

// Defines a family that is declared below. Its kernels are trivially copyable.
#define BERTH_KERNEL_FAMILY(Family, ...)    \
  struct Family : TypeList<__VA_ARGS__> {}; \
  template <MemberOf<Family> K>             \
  Family family_of(const K& kernel)

namespace berth::kernels {

// Each of their kernels derives from MapKernel, RowKernel, ReduceKernel or IndexedKernel.
using SharedFamilies =
    TypeList<struct ElementwiseKernels, struct UnaryKernels, struct DropoutKernels, struct IndexingKernels,
             struct ReductionKernels, struct SoftmaxKernels, struct BatchNormKernels, struct NormalizationKernels,
             struct UpdateKernels, struct SpatialKernels, struct ResampleKernels, struct ComposeKernels,
             struct DetectionKernels, struct MultiboxKernels, struct NmsKernels, struct MathKernels,
             struct IntegerKernels, struct SequenceKernels, struct ScanKernels, struct SortKernels,
             struct ScatterKernels, struct RearrangeKernels, struct GridSampleKernels, struct RecurrentKernels>;
// A back end implements these in its own way.
struct LibraryKernels;
struct FusedKernels;
using AllFamilies = decltype(SharedFamilies() + TypeList<LibraryKernels, FusedKernels>());

template <class K, class Family>
concept MemberOf = (Family::template index_of<K>() >= 0);

template <class K>
concept InFamily = requires(const K& kernel) {
  family_of(kernel);
};

// All that the scratch memory of a ReduceKernel depends on.
struct ReductionShape : ReduceKernel {
  int sums = 0;
  bool declares_operands = false;
};

template <class K>
std::optional<ReductionShape> reduction_shape([[maybe_unused]] const K& kernel) {
  if constexpr (std::is_base_of_v<ReduceKernel, K>) {
    return ReductionShape{kernel, K::kSums, DeclaresOperands<K>};
  } else {
    return std::nullopt;
  }
}

// Copies a T with zeros for its padding, which otherwise holds whatever was on the stack. Capture compares arguments
// as bytes. A compiler that cannot clear padding makes it replay less, with the same results.
template <class T>
void copy_clearing_padding(void* to, const void* from) {
  std::memcpy(to, from, sizeof(T));
#if __has_builtin(__builtin_clear_padding) && !defined(__CUDACC__)
  // GCC 12.2 clears the wrong bytes after a large array of structs, unless the array is inside a union.
  union Wrapped {
    T value;
  };
  __builtin_clear_padding(static_cast<Wrapped*>(to));
#endif
}

// Refers to the arguments of one kernel, without owning them. A back end that runs later keeps a copy.
class Kernel {
 public:
  template <InFamily K>
  Kernel(const K& arguments) : type_(&kTypeOf<K>), arguments_(&arguments) {  // NOLINT(google-explicit-constructor)
    static_assert(std::is_trivially_copyable_v<K> && alignof(K) <= alignof(std::max_align_t));
  }

  // The same for two kernels exactly if their arguments have the same type.
  int id() const { return type_->family << 8 | type_->index; }
  const std::type_info& type() const { return *type_->info; }
  // The arguments. Bytes of padding have any value.
  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(arguments_), type_->size}; }
  // Copies bytes() with zeros for the padding, to memory that is aligned as `new` aligns.
  void copy_arguments(void* to) const { type_->copy(to, arguments_); }
  // The same kernel, on a copy of bytes() that is aligned as `new` aligns.
  Kernel with_arguments(const void* copy) const { return {type_, copy}; }

  bool is_shared() const { return type_->family < AllFamilies::index_of<LibraryKernels>(); }
  std::optional<ReductionShape> reduction() const { return type_->reduction(arguments_); }

  // Null unless the arguments have that type.
  template <InFamily K>
  const K* get_if() const {
    const bool matches = type_->family == kTypeOf<K>.family && type_->index == kTypeOf<K>.index;
    return matches ? static_cast<const K*>(arguments_) : nullptr;
  }

  // Returns visitor(arguments), with the arguments in their own type. The kernel must be of this family.
  template <class Family, class Visitor>
  auto visit(const Visitor& visitor) const {
    return select_type(Family(), type_->index, [&]<class K>(std::type_identity<K> /*type*/) {
      return visitor(*static_cast<const K*>(arguments_));
    });
  }

  // Returns visitor(std::type_identity<Family>()), whose family may be incomplete. The kernel must be a shared one.
  template <class Visitor>
  auto visit_family(const Visitor& visitor) const {
    return select_type(SharedFamilies(), type_->family, visitor);
  }

 private:
  struct Type {
    int family;
    int index;
    size_t size;
    const std::type_info* info;
    std::optional<ReductionShape> (*reduction)(const void* arguments);
    void (*copy)(void* to, const void* from);
  };

  template <class K>
  using FamilyOf = decltype(family_of(std::declval<K>()));

  template <class K>
  static std::optional<ReductionShape> reduction_of(const void* arguments) {
    return reduction_shape(*static_cast<const K*>(arguments));
  }

  template <class K>
  static constexpr Type kTypeOf{AllFamilies::index_of<FamilyOf<K>>(),
                                FamilyOf<K>::template index_of<K>(),
                                sizeof(K),
                                &typeid(K),
                                &reduction_of<K>,
                                &copy_clearing_padding<K>};

  Kernel(const Type* type, const void* arguments) : type_(type), arguments_(arguments) {}

  const Type* type_;
  const void* arguments_;
};

}  // namespace berth::kernels
