#pragma once

#include <gmock/gmock.h>

namespace berth::test {

// Matches a function that throws E with a message that holds every one of `parts`.
template <class E, class... Parts>
auto throws_with(const Parts&... parts) {
  return ::testing::ThrowsMessage<E>(::testing::AllOf(::testing::HasSubstr(parts)...));
}

}  // namespace berth::test

// EXPECT_ERROR(InvalidArgument, matmul(a, b), "matmul", "[2, 3]")
#define EXPECT_ERROR(Type, expression, ...) \
  EXPECT_THAT([&] { static_cast<void>(expression); }, ::berth::test::throws_with<Type>(__VA_ARGS__))
