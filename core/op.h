#pragma once

#include <fmt/core.h>

#include <span>

#include "autograd.h"
#include "saved.h"

namespace berth {

// Its dtype and shape.
std::string to_string(const Tensor& x);

// Lets a message show a value by its to_string().
struct ByToString {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  template <class T, class Context>
  auto format(const T& value, Context& context) const {
    return fmt::format_to(context.out(), "{}", to_string(value));
  }
};

// The name in error messages, and the type in the placement log.
struct OpName {
  std::string_view function;
  std::string_view type;
};

// One call of an op: where it runs, how it reports a mistake, and its entry in the autograd graph.
class Op {
 public:
  // Places the op, by the scope or else by its first input.
  Op(OpName name, const Tensor& first_input, std::string_view user_name = {});
  // For an op with no inputs.
  explicit Op(OpName name, std::string_view user_name = {});
  // For an op that has no choice of device, such as a view.
  Op(std::string_view function, const Device& device) : function_(function), label_(function), device_(device) {}

  const Device& device() const { return device_; }

  // Throws InvalidArgument, with the op's name in front.
  template <class... Arguments>
  void require(bool condition, fmt::format_string<const Arguments&...> message, const Arguments&... arguments) const {
    if (!condition) fail(message, fmt::make_format_args(arguments...));
  }

  // `x` on this op's device. An undefined one is an error that calls it `role`.
  Tensor input(const Tensor& x, std::string_view role) const;
  Tensor floating_input(const Tensor& x, std::string_view role) const;
  Tensor input(const Tensor& x, std::string_view role, DType dtype, const Shape& shape) const;
  // Counts from the end if negative.
  int axis(const Tensor& x, int axis) const;

  // New memory, or `into` if that is defined. It may not overlap the `inputs`.
  Tensor output(const Shape& shape, DType dtype, const Tensor& into = {},
                std::initializer_list<Tensor> inputs = {}) const;
  // Checks memory that the caller gave for a result, and notes the write.
  void will_write(const Tensor& memory, std::string_view role, DType dtype, const Shape& shape) const;

  // Whether autograd follows any of these. Undefined ones are passed over.
  static bool records(std::span<const Tensor> inputs);
  static bool records(std::initializer_list<Tensor> inputs) {
    return records(std::span(inputs.begin(), inputs.size()));
  }
  // Only if records(inputs). `backward` holds Saved values, and never a tensor that autograd follows.
  void record(const Tensor& result, std::span<const Tensor> inputs, BackwardFunction backward) const;
  void record(const Tensor& result, std::initializer_list<Tensor> inputs, BackwardFunction backward) const {
    record(result, std::span(inputs.begin(), inputs.size()), std::move(backward));
  }

 private:
  [[noreturn]] void fail(fmt::string_view message, fmt::format_args arguments) const;

  std::string_view function_;
  OpLabel label_;
  Device device_;
};

}  // namespace berth

template <>
struct fmt::formatter<berth::Shape> : berth::ByToString {};
template <>
struct fmt::formatter<berth::DType> : berth::ByToString {};
template <>
struct fmt::formatter<berth::Tensor> : berth::ByToString {};
