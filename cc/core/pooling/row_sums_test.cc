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

Sums BySorting(const std::vector<BagGradient<float>>& gradients, int dim, int64_t rows) {
  Sums sums;
  RowGroups<float> groups(gradients, dim, rows, {});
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

Sums ByGrouping(const std::vector<BagGradient<float>>& gradients, int dim, int64_t rows,
                const Workers& workers = {}) {
  RowSums summed(gradients, dim, rows, workers);
  Sums sums;
  for (int64_t part = 0; part < summed.parts(); ++part) {
    summed.Sum(part, [&](const Terms& terms) {
      for (int64_t i = 0; i < terms.count; ++i) {
        Numbers& sum = sums[terms.targets[i]];
        EXPECT_TRUE(sum.empty() && terms.winners == nullptr);
        for (int d = 0; d < dim; ++d)
          sum.push_back(0 + terms[i].coefficient * terms[i].upstream[d]);
      }
    });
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
  const Numbers actual = EveryWay(
      [&](const Workers& workers) { return Flatten(ByGrouping(gradients, dim, kRows, workers)); });
  ASSERT_TRUE(AllNear(actual, Flatten(expected), 1e-4));
  ASSERT_TRUE(SameBits(actual, Flatten(BySorting(gradients, dim, kRows))));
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

// Some rows have one term, some a few and some a long sum, and the parts are few or many.
TEST(RowSumsTest, LargeStepsOfAnyWidthHaveTheBitsOfASort) {
  Random random(3);
  for (const auto& [bags, width, dim] :
       {std::tuple{17, 1, 4}, {4001, 7, 2}, {1500, 32, 40}, {90'001, 3, 1}}) {
    for (const int64_t rows : {int64_t{40}, int64_t{100'000}, kMaxRows}) {
      SCOPED_TRACE(Text(bags, " bags of ", width, " from ", rows));
      std::vector<Row> ids(bags * width);
      for (Row& id : ids) {
        const int64_t kind = random.Below(10);
        id = kind == 0 ? kLeftOut + random.Below(2) : rows - 1 - random.Below(kind < 4 ? 2 : rows);
      }
      const std::vector<float> upstream = random.Values(bags * dim);
      const BagGradient<float> all{
          {Bags::OfWidth(bags, width), Mode::kMean}, ids.data(), nullptr, upstream.data(), kScale};
      const BagGradient<float> few{{Bags::OfWidth(5, 1)}, ids.data(), nullptr, upstream.data()};
      const Numbers actual = EveryWay([&, dim = dim](const Workers& workers) {
        return Flatten(ByGrouping({few, all}, dim, rows, workers));
      });
      ASSERT_TRUE(SameBits(actual, Flatten(BySorting({few, all}, dim, rows))));
    }
  }
}

TEST(RowSumsTest, AnIdFindsItsBagAtEveryWidthAndPosition) {
  for (const int64_t width :
       {int64_t{1}, int64_t{3}, int64_t{7}, int64_t{32}, int64_t{1000}, int64_t{65'537}, kMaxIds}) {
    const int64_t bags = kMaxIds / width;
    const Terms terms = GradientTerms({{Bags::OfWidth(bags, width)}}, 1, {}).For({}, {}, 0);
    for (const int64_t bag : {int64_t{0}, bags / 2, bags - 1}) {
      ASSERT_EQ(terms.BagAt(bag * width), bag);
      ASSERT_EQ(terms.BagAt(bag * width + width - 1), bag);
    }
  }
}

TEST(RowSumsTest, AnIdWithoutARowCountsInItsDivisorAndTakesNothing) {
  const Row rows[] = {kNoRow, 4, kLeftOut};
  const float upstream[] = {6};
  ASSERT_TRUE(ByGrouping({{{Bags::OfWidth(1, 3), Mode::kMean}, rows, nullptr, upstream}}, 1, 5) ==
              (Sums{{4, {3}}}));
}

TEST(RowSumsTest, NoIdsGiveNoRowsAndARowPastTheLastIsAnError) {
  ASSERT_TRUE(ByGrouping({{{Bags::OfWidth(0, 1)}}}, 4, 0).empty());
  const Row rows[] = {5};
  const float upstream[] = {1};
  ASSERT_ERROR(Code::kInvalidArgument, "past the last",
               ByGrouping({{{Bags::OfWidth(1, 1)}, rows, nullptr, upstream}}, 1, 5));
}

}  // namespace
}  // namespace mxrec::testing
