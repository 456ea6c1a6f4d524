// GoogleTest, and the few checks that the core's tests add to it.
//
//   ASSERT_TRUE(AllNear(Read(table, {1, 2}), {0.1, 0.2}, 1e-6));
//   ASSERT_ERROR(Code::kInvalidArgument, "has dim 0", HostTable{Options(0)});
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "cc/core/base/error.h"
#include "cc/core/base/function_ref.h"
#include "cc/core/testing/numbers.h"
#include "cc/core/testing/text.h"

namespace mxrec::testing {

using Code = Error::Code;

// Succeeds if each value is within tolerance * (1 + |expected|), or is NaN where NaN is expected.
::testing::AssertionResult AllNear(const Numbers& actual, const Numbers& expected,
                                   double tolerance);

// Succeeds if the values are identical. It tells -0 from 0, but not one NaN from another.
::testing::AssertionResult SameBits(const Numbers& actual, const Numbers& expected);

// Succeeds if `call` throws an Error that has this code, and these words in its message.
::testing::AssertionResult ThrowsError(Code code, const std::string& words,
                                       const FunctionRef<void()>& call);

}  // namespace mxrec::testing

// ThrowsError for a statement.
#define ASSERT_ERROR(code, words, ...) ASSERT_TRUE(ThrowsError(code, words, [&] { __VA_ARGS__; }))
#define EXPECT_ERROR(code, words, ...) EXPECT_TRUE(ThrowsError(code, words, [&] { __VA_ARGS__; }))

// A long test that starts no thread. ThreadSanitizer has nothing to find in it, and leaves it out.
#ifdef __SANITIZE_THREAD__
#define SERIAL_TEST(suite, name) [[maybe_unused]] void suite##name()
#else
#define SERIAL_TEST TEST
#endif
