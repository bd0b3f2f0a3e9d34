#include <fmt/format.h>

#include <ostream>

#include "core/tensor/tensor_impl.h"

namespace berth {
namespace {

// As in NumPy, a larger tensor shows only both ends of each axis.
constexpr int64_t kMaxElements = 1000;
constexpr int64_t kEdge = 3;

std::string float_text(float value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += '.';
  return text;
}

std::vector<std::string> texts(const Tensor& x) {
  std::vector<std::string> result;
  if (is_floating(x.dtype())) {
    for (const float value : x.to_vector()) result.push_back(float_text(value));
  } else {
    for (const int64_t value : x.to_int64s()) {
      result.push_back(x.dtype() != DType::kBool ? std::to_string(value) : value != 0 ? "True" : "False");
    }
  }
  return result;
}

// Prints the axes from `axis` on; the earlier ones have size one.
std::string text(const Tensor& x, int axis, bool abridged) {
  if (axis == x.rank()) return texts(x)[0];
  std::vector<std::string> parts;
  const auto add = [&](int64_t begin, int64_t end) {
    if (axis + 1 == x.rank()) {
      for (std::string& part : texts(narrow(x, axis, begin, end - begin))) parts.push_back(std::move(part));
    } else {
      for (int64_t i = begin; i < end; ++i) parts.push_back(text(narrow(x, axis, i, 1), axis + 1, abridged));
    }
  };
  const int64_t size = x.shape()[axis];
  if (abridged && size > 2 * kEdge) {
    add(0, kEdge);
    parts.emplace_back("...");
    add(size - kEdge, size);
  } else {
    add(0, size);
  }
  return fmt::format("[{}]", fmt::join(parts, " "));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "(undefined)";
  return out << (tensor.numel() == 0 ? "[]" : text(tensor, 0, tensor.numel() > kMaxElements));
}

}  // namespace berth
