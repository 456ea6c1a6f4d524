#include "cc/core/pooling/pool_gradient.h"

#include <cmath>

#include "cc/core/pooling/matrix_bag.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"

namespace mxrec::testing {
namespace {

// What the forward pass leaves for the backward one.
template <class A>
struct Backward {
  Backward(Batch input, std::vector<A> upstream, std::vector<int32_t> winners = {})
      : batch(std::move(input)),
        weights(batch.weights.begin(), batch.weights.end()),
        upstream(std::move(upstream)),
        winners(std::move(winners)),
        rows(batch.Rows()) {}

  BagGradient<A> View() const {
    return {{batch.View(), batch.mode, DataOrNull(weights)},
            rows.data(),
            DataOrNull(winners),
            upstream.data(),
            scale};
  }

  Batch batch;
  std::vector<A> weights, upstream;
  std::vector<int32_t> winners;
  std::vector<Row> rows;
  A scale = 1;
};

enum class Scaling { kNone, kByFrequency };

template <class A>
std::map<int64_t, Numbers> RowGradients(const Backward<A>& backward, int64_t row_count, int dim,
                                        Scaling scaling = Scaling::kNone) {
  std::vector<int64_t> rows;
  std::vector<A> values;
  const auto allocate = [&](int64_t count) {
    rows.assign(count, -1);
    values.assign(count * dim, NAN);
    return RowSlices<A>{rows.data(), values.data()};
  };
  EveryWay([&](const Workers& workers) {
    MatrixGradient<A>(backward.View(), row_count, dim, scaling == Scaling::kByFrequency, allocate,
                      workers);
    Numbers all = values;
    all.insert(all.end(), rows.begin(), rows.end());
    return all;
  });
  std::map<int64_t, Numbers> sums;
  for (size_t r = 0; r < rows.size(); ++r) {
    sums[rows[r]].assign(values.begin() + r * dim, values.begin() + (r + 1) * dim);
  }
  EXPECT_EQ(sums.size(), rows.size());
  return sums;
}

template <class A>
void CheckRowsAgainstTwin(Random& random, const Batch& batch, int64_t row_count, int dim,
                          double tolerance, Scaling scaling = Scaling::kNone) {
  SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim, ", ", row_count, " rows"));
  Backward<A> backward(batch, random.Values<A>(batch.bags() * dim));
  backward.winners = PoolTwin(batch, random.Values(batch.size() * dim), dim).winners;
  backward.scale = -0.75;
  std::map<int64_t, Numbers> expected;
  AddGradientTwin(batch, backward.winners, backward.upstream, dim, backward.scale, expected);
  const std::map<int64_t, Numbers> actual = RowGradients(backward, row_count, dim, scaling);
  ASSERT_EQ(actual.size(), expected.size());
  for (auto& [row, sum] : expected) {
    ASSERT_TRUE(actual.count(row) == 1);
    if (scaling == Scaling::kNone) continue;
    for (double& x : sum) x /= std::count(batch.ids.begin(), batch.ids.end(), row);
  }
  ASSERT_TRUE(AllNear(Flatten(actual), Flatten(expected), tolerance));
}

TEST(PoolGradientTest, RowGradientsMatchTheTwin) {
  Random random(1);
  for (const int dim : {1, 2, 3, 7, 8, 9, 16, 17, 32, 33, 64, 129}) {
    for (const Batch& batch : EveryKindOfBatch(random, 20, 40)) {
      CheckRowsAgainstTwin<float>(random, batch, 40, dim, 2e-5);
      CheckRowsAgainstTwin<double>(random, batch, 40, dim, 1e-13);
    }
  }
}

TEST(PoolGradientTest, RowGradientsOfABatchOfManyTasksMatchTheTwin) {
  Random random(2);
  for (const Batch& batch : EveryKindOfBatch(random, 9000, 3000)) {
    CheckRowsAgainstTwin<double>(random, batch, 3000, 2, 1e-11);
  }
}

TEST(PoolGradientTest, RowsThatDifferInAnyOneBitAreKeptApart) {
  Random random(3);
  for (int bits = 1; bits <= 32; ++bits) {
    const int64_t row_count = std::min(int64_t{1} << bits, kMaxRows), last = row_count - 1;
    for (const int64_t size : {int64_t{100}, 4 * RowsPerTask(1)}) {
      std::vector<int64_t> ids(size);
      for (int64_t& id : ids)
        id = (int64_t{1} << random.Below(bits)) ^ (random.OneIn(2) ? last : 0);
      for (int64_t& id : ids) id = random.OneIn(20) ? last : std::min(id, last);
      CheckRowsAgainstTwin<double>(random, Batch::Unpooled(ids), row_count, 1, 1e-11);
    }
  }
}

TEST(PoolGradientTest, FrequencyScalingDividesByTheCountInTheWholeCall) {
  const Backward<float> backward({{1, 1, 3}, {0, 3}}, {1});
  ASSERT_TRUE(SameBits(Flatten(RowGradients(backward, 4, 1, Scaling::kByFrequency)), {1, 1, 3, 1}));
  Random random(4);
  for (const Batch& batch : EveryKindOfBatch(random, 40, 10)) {
    if (batch.mode == Mode::kMax) continue;
    CheckRowsAgainstTwin<float>(random, batch, 10, 5, 2e-5, Scaling::kByFrequency);
  }
}

TEST(PoolGradientTest, AMeanSharesItsGradientAmongItsIds) {
  const Backward<float> backward({{1, 2, 2, 3}, {0, 4}, Mode::kMean}, {1});
  ASSERT_TRUE(SameBits(Flatten(RowGradients(backward, 4, 1)), {1, 0.25, 2, 0.5, 3, 0.25}));
}

TEST(PoolGradientTest, OnlyTheWinnerOfAMaxTakesAnInfiniteGradient) {
  const Backward<float> backward({{4, 5}, {0, 2}, Mode::kMax}, {INFINITY, 1}, {1, 0});
  ASSERT_TRUE(AllNear(Flatten(RowGradients(backward, 6, 2)), {4, 0, 1, 5, INFINITY, 0}, 0));
}

TEST(PoolGradientTest, NoIdsOrOnlyPaddingGiveNoRows) {
  ASSERT_TRUE(RowGradients<float>({{{}, {0}}, {}}, 0, 1).empty());
  ASSERT_TRUE(RowGradients<float>({{{}, {0, 0}, Mode::kMean}, {1}}, 4, 1).empty());
  ASSERT_TRUE(RowGradients<float>({{{2, 2}, {0, 2}, Mode::kMean, {}, 2}, {1}}, 4, 1).empty());
}

TEST(PoolGradientTest, ARowPastTheMatrixIsAnError) {
  ASSERT_ERROR(Code::kInvalidArgument, "past the last",
               RowGradients<float>({{{1, 4}, {0, 2}}, {1}}, 4, 1));
}

template <class A>
Numbers OfWeights(const Backward<A>& backward, const std::vector<A>& gathered, int dim) {
  return EveryWay([&](const Workers& workers) {
    std::vector<A> out(backward.batch.size(), NAN);
    WeightsGradient(backward.View(), gathered.data(), dim, out.data(), workers);
    return out;
  });
}

template <class A>
void CheckWeightsAgainstTwin(int64_t bags, int dim, double tolerance) {
  Random random(dim);
  for (const Batch& batch : EveryKindOfBatch(random, bags, 40)) {
    if (batch.weights.empty()) continue;
    SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim));
    const Backward<A> backward(batch, random.Values<A>(bags * dim));
    const std::vector<A> gathered = random.Values<A>(batch.size() * dim);
    ASSERT_TRUE(AllNear(OfWeights(backward, gathered, dim),
                        WeightsGradientTwin(batch, gathered, backward.upstream, dim), tolerance));
  }
}

TEST(PoolGradientTest, WeightGradientsMatchCentralDifferences) {
  for (const int dim : {1, 3, 8, 17, 64, 129}) {
    CheckWeightsAgainstTwin<float>(20, dim, 1e-4);
    CheckWeightsAgainstTwin<double>(20, dim, 1e-6);
  }
  CheckWeightsAgainstTwin<double>(RowsPerTask(2), 2, 1e-6);
}

TEST(PoolGradientTest, TheGradientOfAWeightInASumIsItsRowTimesTheUpstream) {
  ASSERT_TRUE(
      SameBits(OfWeights<float>({{{1, 2}, {0, 2}, Mode::kSum, {5, 7}}, {1, 1}}, {1, 10, 2, 20}, 2),
               {11, 22}));
}

TEST(PoolGradientTest, AZeroDivisorGivesZeroGradients) {
  const Backward<float> backward({{1, 2}, {0, 2}, Mode::kMean, {1, -1}}, {1});
  ASSERT_TRUE(AllNear(OfWeights(backward, {1, 2}, 1), {0, 0}, 0));
  ASSERT_TRUE(AllNear(Flatten(RowGradients(backward, 3, 1)), {1, 0, 2, 0}, 0));
}

bool Finite(const Backward<float>& backward, int dim) {
  return EveryWay([&](const Workers&) { return Numbers{1.0 * IsFinite(backward.View(), dim)}; })[0];
}

TEST(PoolGradientTest, ANonFiniteValueIsFoundInAnyColumn) {
  const int dim = 37;
  Backward<float> backward({{1}, {0, 1}}, std::vector<float>(dim, 3e38));
  ASSERT_TRUE(Finite(backward, dim));
  for (float& value : backward.upstream) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      value = bad;
      ASSERT_FALSE(Finite(backward, dim));
    }
    value = -1e-45;
  }
  ASSERT_TRUE(Finite(backward, dim));
}

TEST(PoolGradientTest, ANanCountsOnlyIfItWouldReachARow) {
  ASSERT_TRUE(Finite({{{1, 0}, {0, 1, 1, 2}, Mode::kSum, {}, 0}, {1, NAN, NAN}}, 1));
  ASSERT_TRUE(Finite({{{1, 0}, {0, 2}, Mode::kSum, {1, NAN}, 0}, {1}}, 1));
  ASSERT_FALSE(Finite({{{1, 0}, {0, 2}, Mode::kSum, {NAN, 1}, 0}, {1}}, 1));
}

}  // namespace
}  // namespace mxrec::testing
