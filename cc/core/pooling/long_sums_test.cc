#include "cc/core/kernels/long_sums.h"

#include "cc/core/pooling/matrix_bag.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"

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

TEST(LongSumsTest, LongBagsAndTheirGradientsMatchTheTwinsAmongShortOnes) {
  for (const int dim : {1, 16, 1030}) {
    for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kSqrtn}) {
      for (const bool weighted : {false, true}) {
        Batch batch = BagsOf({2, 0, dim > 16 ? 13'000 : 150'001, 3, kLongSum + 1}, mode, weighted);
        if (weighted) batch.padding = 2;
        SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim));
        std::vector<float> matrix(3 * dim), upstream(batch.bags() * dim);
        for (size_t i = 0; i < matrix.size(); ++i) matrix[i] = 0.1f * (1 + i % 7);
        for (size_t i = 0; i < upstream.size(); ++i) upstream[i] = 0.1f * (1 + i % 11);
        const Reduction<float> reduction = batch.Reduce();

        std::vector<Row> rows(batch.size());
        const Numbers pooled = EveryWay([&](const Workers& workers) {
          std::vector<float> out(upstream.size());
          PoolMatrix<float>({matrix.data(), 3, dim}, batch.ids.data(), batch.padding.value_or(-1),
                            reduction, {out.data(), rows.data()}, workers);
          return out;
        });
        ASSERT_TRUE(
            AllNear(pooled, PoolTwin(batch, GatherTwin(batch, matrix, dim), dim).out, 3e-5));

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
        ASSERT_TRUE(AllNear(gradient, expected, 1e-5));
      }
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
