#include "cc/core/testing/test.h"

#include <cmath>
#include <cstdio>
#include <cstring>

namespace mxrec::testing {
namespace {

// Not a std::exception, so that no handler in a test can take it for the error that it awaits.
struct Failure {
  std::string report;
};

struct Test {
  const char* name;
  void (*run)();
};

std::vector<Test>& Tests() {
  static std::vector<Test> tests;
  return tests;
}

int64_t checks = 0;

template <class Agree>
void CheckEach(const Place& place, const Numbers& actual, const Numbers& expected, Agree agree) {
  CountCheck();
  if (actual.size() != expected.size()) {
    FailCheck(place, Text("got ", actual.size(), " values, expected ", expected.size()));
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (agree(actual[i], expected[i]) || (std::isnan(actual[i]) && std::isnan(expected[i])))
      continue;
    FailCheck(place, Text("value ", i, " is ", actual[i], ", expected ", expected[i]));
  }
}

// Empty if the test passed.
std::string Run(const Test& test) {
  checks = 0;
  try {
    test.run();
  } catch (const Failure& failure) {
    return failure.report;
  } catch (const std::exception& error) {
    return Text("  threw: ", error.what(), "\n");
  }
  return checks > 0 ? "" : "  checked nothing\n";
}

int RunMatching(const char* filter) {
  int ran = 0, failed = 0;
  for (const Test& test : Tests()) {
    if (std::strstr(test.name, filter) == nullptr) continue;
    // The name goes out first, so that a crash shows whose it was.
    std::printf("%s ... ", test.name);
    std::fflush(stdout);
    const std::string report = Run(test);
    std::printf("%s\n%s", report.empty() ? "ok" : "FAILED", report.c_str());
    ++ran;
    failed += !report.empty();
  }
  std::printf("%d tests, %d failed\n", ran, failed);
  return ran == 0 || failed > 0;
}

}  // namespace

bool Register(const char* name, void (*test)()) {
  Tests().push_back({name, test});
  return true;
}

std::vector<std::string>& Case::Stack() {
  static std::vector<std::string> stack;
  return stack;
}

void CountCheck() { ++checks; }

void FailCheck(const Place& place, const std::string& detail) {
  std::string report =
      Text("  ", place.file, ":", place.line, ": ", place.text, "\n  ", detail, "\n");
  for (const std::string& name : Case::Stack()) report += "  with " + name + "\n";
  throw Failure{report};
}

void CheckNear(const Place& place, double tolerance, const Numbers& actual,
               const Numbers& expected) {
  CheckEach(place, actual, expected, [tolerance](double x, double y) {
    return std::isinf(y) ? x == y : std::abs(x - y) <= tolerance * (1 + std::abs(y));
  });
}

void CheckSameBits(const Place& place, const Numbers& actual, const Numbers& expected) {
  CheckEach(place, actual, expected,
            [](double x, double y) { return x == y && std::signbit(x) == std::signbit(y); });
}

void CheckFails(const Place& place, Code code, const std::string& words,
                const std::function<void()>& call) {
  CountCheck();
  try {
    call();
  } catch (const Error& error) {
    if (error.code() == code && std::strstr(error.what(), words.c_str()) != nullptr) return;
    FailCheck(place, Text("got code ", error.code(), ": ", error.what(), "\n  expected code ", code,
                          " and the words: ", words));
  }
  FailCheck(place, "nothing was thrown");
}

}  // namespace mxrec::testing

int main(int argc, char** argv) { return mxrec::testing::RunMatching(argc > 1 ? argv[1] : ""); }
