#include "cc/core/base/exact_sum.h"

#include <algorithm>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

TEST(ExactSumTest, TheOrderAndGroupingOfTermsChangeNoBit) {
  Random random(1);
  std::vector<float> terms(5000);
  for (float& term : terms) term = std::ldexp(1.f + random.Below(1 << 20), random.Below(80) - 60);
  ExactSum forwards, halves[2];
  long double expected = 0;
  for (const float term : terms) forwards.Add(term), expected += term;
  std::sort(terms.begin(), terms.end());
  for (size_t i = 0; i < terms.size(); ++i) halves[i % 2].Add(terms[i]);
  halves[0].Add(halves[1]);
  ASSERT_TRUE(forwards.value() == halves[0].value());
  ASSERT_LT(std::abs(forwards.value() / expected - 1), 1e-14);
}

TEST(ExactSumTest, ZeroSubnormalAndInfiniteTermsCount) {
  ExactSum sum;
  sum.Add(0.f);
  ASSERT_TRUE(sum.value() == 0);
  sum.Add(0x1p-149f);
  ASSERT_TRUE(sum.value() == 0x1p-149);
  sum.Add(INFINITY);
  ASSERT_TRUE(std::isinf(sum.value()));
}

}  // namespace
}  // namespace mxrec::testing
