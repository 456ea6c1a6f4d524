#include "cc/core/testing/checks.h"

#include <cmath>
#include <cstring>

namespace mxrec::testing {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

AssertionResult AllAgree(const Numbers& actual, const Numbers& expected,
                         const FunctionRef<bool(double, double)>& agree) {
  if (actual.size() != expected.size()) {
    return AssertionFailure() << "got " << actual.size() << " values, expected " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double x = actual[i], y = expected[i];
    if (agree(x, y) || (std::isnan(x) && std::isnan(y))) continue;
    return AssertionFailure() << "value " << i << " is " << x << ", expected " << y;
  }
  return AssertionSuccess();
}

}  // namespace

AssertionResult AllNear(const Numbers& actual, const Numbers& expected, double tolerance) {
  return AllAgree(actual, expected, [tolerance](double x, double y) {
    return std::isinf(y) ? x == y : std::abs(x - y) <= tolerance * (1 + std::abs(y));
  });
}

AssertionResult SameBits(const Numbers& actual, const Numbers& expected) {
  return AllAgree(actual, expected,
                  [](double x, double y) { return x == y && std::signbit(x) == std::signbit(y); });
}

AssertionResult ThrowsError(Code code, const std::string& words, const FunctionRef<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() == code && std::strstr(error.what(), words.c_str()) != nullptr) {
      return AssertionSuccess();
    }
    return AssertionFailure() << Text("got code ", error.code(), ": ", error.what(),
                                      "\nexpected code ", code, " and the words: ", words);
  }
  return AssertionFailure() << "nothing was thrown";
}

}  // namespace mxrec::testing
