#include "cc/core/table/initializer.h"

#include <algorithm>
#include <cmath>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"

namespace mxrec::testing {
namespace {

using Kind = Initializer::Kind;
constexpr Kind kRandomKinds[] = {Kind::kUniform, Kind::kNormal, Kind::kTruncatedNormal};

std::vector<float> Fill(const Initializer& initializer, uint64_t seed, int64_t key, int dim) {
  std::vector<float> values(dim, NAN);
  initializer.Fill(seed, key, dim, values.data());
  return values;
}

// The rows of keys 0 to 4095, one after another.
constexpr int kDim = 32;
std::vector<float> Sample(Kind kind, uint64_t seed = 1) {
  std::vector<float> values(4096 * kDim);
  for (int key = 0; key < 4096; ++key)
    Initializer{kind, 0, 1}.Fill(seed, key, kDim, &values[key * kDim]);
  return values;
}

// Saved tables rely on these numbers. If this test fails, the code is wrong, never the numbers.
TEST(InitializerTest, InitialValuesNeverChange) {
  ASSERT_EQ(Fill({Kind::kUniform, 0, 1}, 0, 0, 3),
            Floats({0x1.aee5f4p-2, 0x1.8ad7b6p-1, 0x1.512daep-1}));
  ASSERT_EQ(Fill({Kind::kUniform, 0, 1}, 42, -1, 3),
            Floats({0x1.2c7c82p-1, 0x1.2cd19cp-2, 0x1.08f116p-1}));
  ASSERT_EQ(Fill({Kind::kUniform, 0, 1}, UINT64_MAX, INT64_MIN, 3),
            Floats({0x1.592554p-2, 0x1.837f9p-4, 0x1.481edep-1}));
  ASSERT_EQ(Fill({Kind::kNormal, 0, 1}, 0, 0, 3),
            Floats({-0x1.994acap-3, 0x1.7c46eep-1, 0x1.a2515cp-2}));
  ASSERT_EQ(Fill({Kind::kNormal, 0, 1}, 42, -1, 3),
            Floats({0x1.c1a10ep-3, -0x1.15b6a8p-1, 0x1.66bb8cp-5}));
  ASSERT_EQ(Fill({Kind::kNormal, 0, 1}, UINT64_MAX, INT64_MIN, 3),
            Floats({-0x1.ae9a2ep-2, -0x1.501be4p+0, 0x1.716b06p-2}));
  ASSERT_EQ(Fill({Kind::kTruncatedNormal, 0, 1}, 0, 0, 3),
            Floats({-0x1.866fb8p-3, 0x1.67b75cp-1, 0x1.8e44b4p-2}));
  ASSERT_EQ(Fill({Kind::kTruncatedNormal, 0, 1}, 42, -1, 3),
            Floats({0x1.acdc9cp-3, -0x1.07dcd2p-1, 0x1.566684p-5}));
  ASSERT_EQ(Fill({Kind::kTruncatedNormal, 0, 1}, UINT64_MAX, INT64_MIN, 3),
            Floats({-0x1.99e65ep-2, -0x1.35e13ep+0, 0x1.5fea04p-2}));
  // The last column of the widest row, and both far tails, which are not interpolated.
  const auto wide = [](Kind kind) {
    const std::vector<float> row = Fill({kind, 0, 1}, 1, 2, 8192);
    return std::vector{row[8191], row[997], row[2904]};
  };
  ASSERT_EQ(wide(Kind::kUniform), Floats({0x1.51af6ep-1, 0x1.ca8p-15, 0x1.ffdac6p-1}));
  ASSERT_EQ(wide(Kind::kNormal), Floats({0x1.a514d6p-2, -0x1.ef3908p+1, 0x1.b924d4p+1}));
  ASSERT_EQ(wide(Kind::kTruncatedNormal), Floats({0x1.90e2bp-2, -0x1.ffc0bcp+0, 0x1.feb894p+0}));
}

TEST(InitializerTest, EveryInstructionSetGivesAPrefixOfTheSameRow) {
  for (const Kind kind : kRandomKinds) {
    const std::vector<float> widest = Fill({kind, 0.5, 3}, 7, -9, 140);
    for (int dim = 1; dim < 140; ++dim) {
      ASSERT_TRUE(
          SameBits(EveryWay([&](const Workers&) { return Fill({kind, 0.5, 3}, 7, -9, dim); }),
                   Numbers(widest.begin(), widest.begin() + dim)));
    }
  }
}

TEST(InitializerTest, AConstantIgnoresSeedKeyAndScale) {
  ASSERT_EQ(Fill({Kind::kConstant, -2.5, 3}, 8, 9, 3), Floats({-2.5, -2.5, -2.5}));
}

TEST(InitializerTest, OffsetAndScaleApplyToTheStandardValue) {
  for (const Kind kind : kRandomKinds) {
    std::vector<float> expected = Fill({kind, 0, 1}, 1, 2, 20);
    for (float& value : expected) value = -3 + 0.1f * value;
    ASSERT_TRUE(SameBits(Fill({kind, -3, 0.1}, 1, 2, 20), expected));
  }
}

TEST(InitializerTest, UniformValuesFillTheOpenUnitIntervalEvenly) {
  std::vector<float> values = Sample(Kind::kUniform);
  std::sort(values.begin(), values.end());
  ASSERT_TRUE(values.front() > 0 && values.back() < 1);
  Numbers even;
  for (size_t i = 0; i < values.size(); ++i) even.push_back((i + 0.5) / values.size());
  ASSERT_TRUE(AllNear(values, even, 0.005));
}

TEST(InitializerTest, NormalValuesAreTheQuantilesOfTheUniformOnes) {
  const auto cdf = [](double x) { return 0.5 * std::erfc(-x / std::sqrt(2.0)); };
  Numbers normal, truncated;
  for (const float x : Sample(Kind::kNormal)) normal.push_back(cdf(x));
  for (const float x : Sample(Kind::kTruncatedNormal)) {
    ASSERT_LE(std::abs(x), 2);
    truncated.push_back((cdf(x) - cdf(-2)) / (cdf(2) - cdf(-2)));
  }
  ASSERT_TRUE(AllNear(normal, Sample(Kind::kUniform), 2e-5));
  ASSERT_TRUE(AllNear(truncated, Sample(Kind::kUniform), 1e-6));
}

TEST(InitializerTest, NeighbouringColumnsKeysAndSeedsAreUncorrelated) {
  const std::vector<float> first = Sample(Kind::kNormal, 1), second = Sample(Kind::kNormal, 2);
  const auto correlation = [](const std::vector<float>& x, const std::vector<float>& y, int lag) {
    double sum = 0;
    for (size_t i = 0; i + lag < x.size(); ++i) sum += x[i] * y[i + lag];
    return sum / x.size();
  };
  ASSERT_TRUE(AllNear(
      {correlation(first, first, 1), correlation(first, first, kDim), correlation(first, second, 0),
       correlation(first, second, kDim), correlation(second, first, kDim)},
      {0, 0, 0, 0, 0}, 0.015));
}

TEST(InitializerTest, KindsAreFoundByName) {
  ASSERT_EQ(Initializer::ParseKind("constant"), Kind::kConstant);
  ASSERT_EQ(Initializer::ParseKind("uniform"), Kind::kUniform);
  ASSERT_EQ(Initializer::ParseKind("normal"), Kind::kNormal);
  ASSERT_EQ(Initializer::ParseKind("truncated_normal"), Kind::kTruncatedNormal);
  ASSERT_ERROR(Code::kInvalidArgument, "'glorot'", Initializer::ParseKind("glorot"));
}

}  // namespace
}  // namespace mxrec::testing
