// A test harness small enough to need no download. It supplies main(), which runs every test, or
// those whose names contain its first argument.
//
//   TEST(AnEmptyIndexHoldsNoKey) { CHECK_EQ(KeyIndex().Find(1), kNoRow); }
//
// A failed check ends its test by throwing, so checks belong on the test's own thread. A test that
// makes no check fails.
#pragma once

#include <cstdint>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "cc/core/base/error.h"

namespace mxrec::testing {

using Code = Error::Code;

struct Place {
  const char* file;
  int line;
  const char* text;
};

bool Register(const char* name, void (*test)());
void CountCheck();
[[noreturn]] void FailCheck(const Place& place, const std::string& detail);

template <class T>
void Print(std::ostream& out, const T& value) {
  if constexpr (std::is_enum_v<T>) {
    out << static_cast<int>(value);
  } else {
    out << value;
  }
}

template <class T>
void Print(std::ostream& out, const std::vector<T>& values) {
  out << values.size() << " values:";
  for (size_t i = 0; i < values.size() && i < 16; ++i) out << ' ' << values[i];
}

template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream out;
  out.precision(9);
  (Print(out, parts), ...);
  return out.str();
}

// Names the case in hand, while it lives, in the report of any failed check.
class Case {
 public:
  template <class... Parts>
  explicit Case(const Parts&... parts) {
    Stack().push_back(Text(parts...));
  }
  ~Case() { Stack().pop_back(); }
  Case(const Case&) = delete;

  static std::vector<std::string>& Stack();
};

// `expected` takes the type of `actual`, so that it may be a plain literal or a braced list.
template <class T>
void CheckEqual(const Place& place, const T& actual, const std::common_type_t<T>& expected) {
  CountCheck();
  if (!(actual == expected)) FailCheck(place, Text("got ", actual, "\n  expected ", expected));
}

// Numbers of either precision. Widening is exact, so it hides no difference.
struct Numbers : std::vector<double> {
  using vector::vector;
  template <class T>
  Numbers(const std::vector<T>& values) : vector(values.begin(), values.end()) {}
};

void CheckNear(const Place& place, double tolerance, const Numbers& actual,
               const Numbers& expected);
void CheckSameBits(const Place& place, const Numbers& actual, const Numbers& expected);
void CheckFails(const Place& place, Code code, const std::string& words,
                const std::function<void()>& call);

}  // namespace mxrec::testing

#define TEST(name)                                                       \
  void name();                                                           \
  const bool registered##name = ::mxrec::testing::Register(#name, name); \
  void name()

// A long test that starts no thread, so that ThreadSanitizer has nothing to find in it.
#ifdef __SANITIZE_THREAD__
#define SERIAL_TEST(name) [[maybe_unused]] void name()
#else
#define SERIAL_TEST TEST
#endif

#define CHECK(...) CheckEqual<bool>({__FILE__, __LINE__, #__VA_ARGS__}, (__VA_ARGS__), true)
#define CHECK_EQ(...) CheckEqual({__FILE__, __LINE__, #__VA_ARGS__}, __VA_ARGS__)
// (tolerance, actual, expected): each within tolerance * (1 + |expected|), or both NaN.
#define CHECK_NEAR(...) CheckNear({__FILE__, __LINE__, #__VA_ARGS__}, __VA_ARGS__)
// (actual, expected): tells -0 from 0, but no NaN from another.
#define CHECK_SAME_BITS(...) CheckSameBits({__FILE__, __LINE__, #__VA_ARGS__}, __VA_ARGS__)
// The statement throws an Error with this code, and these words in its message.
#define CHECK_FAILS(code, words, ...) \
  CheckFails({__FILE__, __LINE__, #__VA_ARGS__}, code, words, [&] { __VA_ARGS__; })
