#include "berth/allocator/labels.h"

#include <utility>

namespace berth {
namespace {

template <LabelKind Kind>
constinit thread_local std::string_view innermost;

}  // namespace

template <LabelKind Kind>
Label<Kind>::Label(std::string_view text) noexcept : outer_(std::exchange(innermost<Kind>, text)) {}

template <LabelKind Kind>
Label<Kind>::~Label() {
  innermost<Kind> = outer_;
}

template <LabelKind Kind>
std::string_view Label<Kind>::current() noexcept {
  return innermost<Kind>;
}

template class Label<LabelKind::kOp>;
template class Label<LabelKind::kLayer>;

}  // namespace berth
