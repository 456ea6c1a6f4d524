#include "cc/core/long_sums.h"

#include "cc/core/matrix_bag.h"
#include "cc/core/row_sums.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/every_way.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

// Rows 0 to 2 in turn, in bags of these sizes.
Batch BagsOf(const std::vector<int64_t>& sizes, Mode mode, bool weighted) {
  Batch batch{{}, {0}, mode};
  for (const int64_t size : sizes) batch.offsets.push_back(batch.offsets.back() + size);
  for (int64_t i = 0; i < batch.offsets.back(); ++i) {
    batch.ids.push_back(i % 3);
    if (weighted) batch.weights.push_back(0.3f + i % 2);
  }
  return batch;
}

TEST(LongBagsAndTheirGradientsMatchTheTwinsAmongShortOnes) {
  for (const int dim : {1, 16, 1030}) {
    for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kSqrtn}) {
      for (const bool weighted : {false, true}) {
        Batch batch = BagsOf({2, 0, dim > 16 ? 13'000 : 150'001, 3, kLongSum + 1}, mode, weighted);
        if (weighted) batch.padding = 2;
        const Case name(batch.Describe(), ", dim ", dim);
        std::vector<float> matrix(3 * dim), upstream(batch.bags() * dim);
        for (size_t i = 0; i < matrix.size(); ++i) matrix[i] = 0.1f * (1 + i % 7);
        for (size_t i = 0; i < upstream.size(); ++i) upstream[i] = 0.1f * (1 + i % 11);
        const Reduction<float> reduction{batch.View(), mode, DataOrNull(batch.weights)};

        std::vector<Row> rows(batch.size());
        const Numbers pooled = EveryWay([&](const Workers& workers) {
          std::vector<float> out(upstream.size());
          PoolMatrix<float>({matrix.data(), 3, dim}, batch.ids.data(), batch.padding.value_or(-1),
                            reduction, {out.data(), rows.data()}, workers);
          return out;
        });
        CHECK_NEAR(3e-5, pooled, PoolTwin(batch, GatherTwin(batch, matrix, dim), dim).out);

        std::map<int64_t, Numbers> sums;
        AddGradientTwin(batch, {}, upstream, dim, 1, sums);
        Numbers expected;
        for (const auto& [row, sum] : sums) expected.insert(expected.end(), sum.begin(), sum.end());
        const Numbers gradient = EveryWay([&](const Workers& workers) {
          std::vector<int64_t> indices(sums.size());
          std::vector<float> values(expected.size());
          const auto allocate = [&](int64_t) {
            return RowSlices<float>{indices.data(), values.data()};
          };
          MatrixGradient<float>({reduction, rows.data(), nullptr, upstream.data()}, 3, dim, false,
                                allocate, workers);
          return values;
        });
        CHECK_NEAR(1e-5, gradient, expected);
      }
    }
  }
}

TEST(UpToTheLimitASumHasTheBitsOfALoop) {
  float sum = 0;
  for (int i = 0; i < kLongSum; ++i) sum += 0.1f;
  Table table(Options(1));
  Assign(table, {1}, {0.1});
  const Batch batch{std::vector<int64_t>(3 * kLongSum, 1), {0, kLongSum, 3 * kLongSum}};
  CHECK_EQ(Look(table, batch).out[0], sum);

  std::vector<int64_t> keys(kLongSum, 2);
  keys.resize(3 * kLongSum, 3);
  Train(table, keys, std::vector(keys.size(), 0.1f));
  CHECK_EQ(Read(table, {2}), {-sum});
}

TEST(AHotKeyGetsTheSameBitsInASmallStepAsInALargeOne) {
  for (const int dim : {1, 8}) {
    TableOptions options = Options(dim);
    options.padding_idx = -1;
    Table small(options), large(options);
    std::vector<int64_t> keys(30'000, 1);
    CHECK(RowSums::Suits(keys.size(), dim));
    Train(small, keys, std::vector(keys.size() * dim, 0.1f));
    while (RowSums::Suits(keys.size(), dim)) keys.push_back(-1);
    Train(large, keys, std::vector(keys.size() * dim, 0.1f));
    CHECK_NEAR(1e-5, Read(small, {1}), Numbers(dim, -3000));
    CHECK_SAME_BITS(Read(small, {1}), Read(large, {1}));
  }
}

TEST(EachColumnOfALongRunOfMaximaGoesToItsWinner) {
  constexpr int kDim = 1030, kBags = kLongSum + 1;
  Table table(Options(kDim));
  std::vector<float> values(2 * kDim), expected(2 * kDim);
  for (int d = 0; d < kDim; ++d) {
    const int winner = (d % 3 == 0) * kDim + d;
    values[winner] = 1;
    expected[winner] = 1 - kBags;
  }
  Assign(table, {0, 1}, values);
  Batch batch{{}, {0}, Mode::kMax};
  for (int bag = 0; bag < kBags; ++bag) {
    batch.ids.insert(batch.ids.end(), {0, 1});
    batch.offsets.push_back(batch.size());
  }
  table.Apply({Look(table, batch).Gradient()}, 1, {});
  CHECK_EQ(Read(table, {0, 1}), expected);
}

}  // namespace
}  // namespace mxrec::testing
