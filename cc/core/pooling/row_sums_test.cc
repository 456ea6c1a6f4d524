#include "cc/core/pooling/row_sums.h"

#include <map>

#include "cc/core/pooling/row_groups.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"

namespace mxrec::testing {
namespace {

constexpr int64_t kRows = 30;
constexpr float kScale = 0.75;

// A lookup's gradient, whose upstream lies among other columns, as in a joined one.
struct Lookup {
  Lookup(Random& random, Batch from, int dim, bool by_width)
      : batch(std::move(from)), upstream(random.Values(batch.bags() * dim)), rows(batch.Rows()) {
    winners = PoolTwin(batch, GatherTwin(batch, random.Values(kRows * dim), dim), dim).winners;
    const int64_t stride = dim + 5;
    joined.assign(batch.bags() * stride, NAN);
    for (int64_t bag = 0; bag < batch.bags(); ++bag) {
      std::copy_n(&upstream[bag * dim], dim, &joined[bag * stride + 2]);
    }
    const Bags bags = by_width ? Bags::OfWidth(batch.size(), 1) : batch.View();
    const Reduction<float> reduction{bags, batch.mode, DataOrNull(batch.weights)};
    gradient = {reduction, rows.data(), DataOrNull(winners), &joined[2], kScale, stride};
  }

  Batch batch;
  std::vector<float> upstream, joined;
  std::vector<Row> rows;
  std::vector<int32_t> winners;
  BagGradient<float> gradient;
};

using Sums = std::map<int64_t, Numbers>;

Sums BySorting(const std::vector<BagGradient<float>>& gradients, int dim) {
  Sums sums;
  RowGroups<float> groups(gradients, dim, kRows, {});
  for (int64_t part = 0; part < groups.parts(); ++part) {
    const Runs<float> runs = groups.Sort(part);
    std::vector<float> merged(runs.count * dim);
    std::get<MergeKernel<float>>(ActiveKernels().merge)(runs, merged.data());
    for (int64_t r = 0; r < runs.count; ++r) {
      sums[runs.runs[r].row].assign(&merged[r * dim], &merged[r * dim] + dim);
    }
  }
  return sums;
}

void CheckSums(const std::vector<const Lookup*>& lookups, int dim) {
  SCOPED_TRACE(Text(lookups[0]->batch.Describe(), ", dim ", dim));
  std::vector<BagGradient<float>> gradients;
  Sums expected;
  for (const Lookup* const lookup : lookups) {
    gradients.push_back(lookup->gradient);
    AddGradientTwin(lookup->batch, lookup->winners, lookup->upstream, dim, kScale, expected);
  }
  const Numbers actual = EveryWay([&](const Workers&) {
    const RowSums summed = RowSums::IfSuited(gradients, dim, kRows).value();
    Sums sums;
    for (const auto [row, number] : summed.rows()) {
      sums[row].assign(summed.sums() + number * dim, summed.sums() + (number + 1) * dim);
    }
    EXPECT_EQ(sums.size(), summed.rows().size());
    return Flatten(sums);
  });
  ASSERT_TRUE(AllNear(actual, Flatten(expected), 1e-4));
  ASSERT_TRUE(SameBits(actual, Flatten(BySorting(gradients, dim))));
}

constexpr int kDims[] = {1, 3, 8, 16, 17, 32, 64, 300};

TEST(RowSumsTest, SumsMatchTheTwinAndTheBitsOfASort) {
  Random random(1);
  for (const int dim : kDims) {
    const std::vector<Batch> batches = EveryKindOfBatch(random, 40, kRows);
    for (const Batch& batch : batches) {
      const Lookup first(random, batch, dim, false);
      const Lookup second(random, batches[random.Below(batches.size())], dim, false);
      CheckSums({&first, &second}, dim);
    }
  }
}

TEST(RowSumsTest, SoDoThoseOfBagsOfOneId) {
  Random random(2);
  for (const int dim : kDims) {
    for (Batch batch : EveryKindOfBatch(random, 20, kRows)) {
      batch.offsets = Batch::Unpooled(batch.ids).offsets;
      const Lookup lookup(random, batch, dim, true);
      CheckSums({&lookup}, dim);
    }
  }
}

TEST(RowSumsTest, AnIdWithoutARowCountsInItsDivisorAndTakesNothing) {
  const Row rows[] = {kNoRow, 4, kLeftOut};
  const float upstream[] = {6};
  const RowSums summed =
      RowSums::IfSuited({{{Bags::OfWidth(1, 3), Mode::kMean}, rows, nullptr, upstream}}, 1, 5)
          .value();
  ASSERT_EQ(summed.rows().size(), 1);
  ASSERT_EQ(summed.rows()[0].row, 4);
  ASSERT_EQ(summed.sums()[summed.rows()[0].index], 3);
}

TEST(RowSumsTest, NoIdsGiveNoRowsAndARowPastTheLastIsAnError) {
  ASSERT_TRUE(RowSums::IfSuited({{{Bags::OfWidth(0, 1)}}}, 4, 5)->rows().empty());
  const Row rows[] = {5};
  const float upstream[] = {1};
  ASSERT_ERROR(Code::kInvalidArgument, "past the last",
               RowSums::IfSuited({{{Bags::OfWidth(1, 1)}, rows, nullptr, upstream}}, 1, 5));
}

}  // namespace
}  // namespace mxrec::testing
