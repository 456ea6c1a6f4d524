#include <cmath>

#include "cc/core/pooling/matrix_bag.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/every_way.h"

namespace mxrec::testing {
namespace {

// Both sides of 1, 2, 4 and 8 vectors at every vector width, and rows that take several passes.
constexpr int kDims[] = {1,  2,  3,  4,  5,  6,  7,  8,  9,   12,  15,  16,  17,
                         24, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129, 261};

template <class T>
std::vector<T> RandomMatrix(Random& random, int64_t size) {
  if constexpr (std::is_floating_point_v<T>) {
    return random.Values<T>(size);
  } else {
    // Either sign, and a size in [1/4, 1).
    const int quarter = std::is_same_v<T, Half> ? 0x3400 : 0x3e80;
    const int one = std::is_same_v<T, Half> ? 0x3c00 : 0x3f80;
    std::vector<T> values(size);
    for (T& value : values) {
      value.bits = quarter + random.Below(one - quarter);
      value.bits |= random.Below(2) << 15;
    }
    return values;
  }
}

template <class A>
struct Result {
  std::vector<A> out, gathered;
  std::vector<Row> rows;
  std::vector<int32_t> winners;
};

enum class Outputs { kForwardOnly, kAll };

template <class T, class A = Accumulator<T>>
Result<A> RunPool(const Batch& batch, const std::vector<T>& matrix, int dim, Outputs outputs,
                  const Workers& workers = {}) {
  // No test expects this value, so one that is left unwritten shows.
  constexpr int kUnwritten = 77777;
  Result<A> result;
  result.out.assign(batch.bags() * dim, kUnwritten);
  if (outputs == Outputs::kAll) {
    result.gathered.assign(batch.size() * dim, kUnwritten);
    result.rows.assign(batch.size(), kUnwritten);
    if (batch.mode == Mode::kMax) result.winners.assign(result.out.size(), kUnwritten);
  }
  const std::vector<A> weights(batch.weights.begin(), batch.weights.end());
  PoolMatrix<T>({matrix.data(), static_cast<int64_t>(matrix.size()) / dim, dim}, batch.ids.data(),
                batch.padding.value_or(-1), {batch.View(), batch.mode, DataOrNull(weights)},
                {result.out.data(), DataOrNull(result.rows), DataOrNull(result.winners),
                 DataOrNull(result.gathered)},
                workers);
  return result;
}

template <class T>
void CheckAgainstTwin(const Batch& batch, const std::vector<T>& matrix, int dim) {
  SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim));
  const Numbers gathered = GatherTwin(batch, matrix, dim);
  const Pooled expected = PoolTwin(batch, gathered, dim);
  const Numbers out = EveryWay([&](const Workers& workers) {
    const auto result = RunPool(batch, matrix, dim, Outputs::kAll, workers);
    EXPECT_EQ(result.rows, batch.Rows());
    EXPECT_EQ(result.winners, expected.winners);
    EXPECT_TRUE(SameBits(result.gathered, gathered));
    EXPECT_TRUE(
        SameBits(RunPool(batch, matrix, dim, Outputs::kForwardOnly, workers).out, result.out));
    return result.out;
  });
  if (batch.mode == Mode::kMax) {
    ASSERT_TRUE(SameBits(out, expected.out));
  } else {
    ASSERT_TRUE(AllNear(out, expected.out, std::is_same_v<T, double> ? 1e-13 : 2e-5));
  }
}

template <class T>
void CheckEveryDimAndKind() {
  Random random(1);
  for (const int dim : kDims) {
    const std::vector<T> matrix = RandomMatrix<T>(random, 20 * dim);
    for (const Batch& batch : EveryKindOfBatch(random, 16, 20))
      CheckAgainstTwin(batch, matrix, dim);
  }
}

TEST(PoolTest, FloatsPoolLikeTheTwin) { CheckEveryDimAndKind<float>(); }
TEST(PoolTest, DoublesPoolLikeTheTwin) { CheckEveryDimAndKind<double>(); }
TEST(PoolTest, HalvesPoolLikeTheTwin) { CheckEveryDimAndKind<Half>(); }
TEST(PoolTest, BFloat16sPoolLikeTheTwin) { CheckEveryDimAndKind<BFloat16>(); }

TEST(PoolTest, ABatchOfManyTasksPoolsLikeTheTwin) {
  Random random(2);
  const int dim = 9;
  const std::vector<float> matrix = random.Values(500 * dim);
  for (const Batch& batch : EveryKindOfBatch(random, RowsPerTask(dim), 500)) {
    CheckAgainstTwin(batch, matrix, dim);
  }
}

TEST(PoolTest, BagsOfOneIdFillTheirColumnsOfAJoinedOutputAndNoOthers) {
  Random random(3);
  for (const int dim : kDims) {
    const std::vector<float> matrix = random.Values(20 * dim);
    for (Batch batch : EveryKindOfBatch(random, dim == 16 ? 1000 : 20, 20)) {
      batch.offsets = Batch::Unpooled(batch.ids).offsets;
      SCOPED_TRACE(Text(batch.Describe(), ", dim ", dim));
      const int64_t stride = dim + 3;
      const Numbers pooled = PoolTwin(batch, GatherTwin(batch, matrix, dim), dim).out;
      Numbers expected(batch.size() * stride, 7);
      for (int64_t i = 0; i < batch.size(); ++i) {
        std::copy_n(&pooled[i * dim], dim, &expected[i * stride + 1]);
      }
      const Numbers joined = EveryWay([&](const Workers& workers) {
        std::vector<float> out(expected.size(), 7);
        PoolOutputs<float> outputs{&out[1]};
        outputs.stride = stride;
        PoolMatrix<float>({matrix.data(), 20, dim}, batch.ids.data(), batch.padding.value_or(-1),
                          {Bags::OfWidth(batch.size(), 1), batch.mode, DataOrNull(batch.weights)},
                          outputs, workers);
        return out;
      });
      ASSERT_TRUE(AllNear(joined, expected, 1e-6));
    }
  }
}

TEST(PoolTest, ABagMayBeLongerThanATask) {
  Random random(3);
  const int dim = 5;
  const int64_t size = 3 * RowsPerTask(dim);
  Batch batch{{}, {0, 0, 2, size - 1, size, size}};
  batch.padding = 0;
  while (batch.size() < size) batch.ids.push_back(random.Below(50));
  for (const Mode mode : {Mode::kMean, Mode::kMax}) {
    batch.mode = mode;
    CheckAgainstTwin(batch, random.Values(50 * dim), dim);
  }
}

template <class T>
void CheckEveryBitPattern() {
  std::vector<T> matrix(1 << 16);
  for (size_t i = 0; i < matrix.size(); ++i) matrix[i].bits = i;
  for (const int dim : {1, 4, 8, 16, 256}) {
    std::vector<int64_t> ids(matrix.size() / dim);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = i;
    const Batch batch = Batch::Unpooled(ids);
    const Numbers out = EveryWay([&](const Workers& workers) {
      return RunPool(batch, matrix, dim, Outputs::kForwardOnly, workers).out;
    });
    ASSERT_TRUE(SameBits(out, GatherTwin(batch, matrix, dim)));
  }
}

TEST(PoolTest, EveryHalfWidensExactly) {
  ASSERT_EQ(ValueOf(Half{0x7bff}), 65504);
  ASSERT_EQ(ValueOf(Half{0x8001}), -0x1p-24);
  CheckEveryBitPattern<Half>();
}

TEST(PoolTest, EveryBFloat16WidensExactly) {
  ASSERT_EQ(ValueOf(BFloat16{0xc020}), -2.5);
  CheckEveryBitPattern<BFloat16>();
}

TEST(PoolTest, HalfTypesAreSummedInFloat) {
  const Batch batch{std::vector<int64_t>(4097, 0), {0, 4097}};
  ASSERT_EQ(RunPool<Half>(batch, {{0x3c00}}, 1, Outputs::kForwardOnly).out, Floats({4097}));
  ASSERT_EQ(RunPool<BFloat16>(batch, {{0x3f80}}, 1, Outputs::kForwardOnly).out, Floats({4097}));
}

template <class T>
void CheckMaxOfSpecialValues() {
  constexpr T kSpecial[] = {-INFINITY, -INFINITY, -1, -0.0, 0, 1, 1, INFINITY, NAN};
  Random random(4);
  for (const int dim : kDims) {
    std::vector<T> matrix(12 * dim);
    for (T& value : matrix) value = kSpecial[random.Below(std::size(kSpecial))];
    for (const Batch& batch : EveryKindOfBatch(random, 16, 12)) {
      if (batch.mode == Mode::kMax) CheckAgainstTwin(batch, matrix, dim);
    }
  }
}

TEST(PoolTest, MaxTakesTheFirstNanOrElseTheFirstOfEqualValues) {
  const auto result =
      RunPool<float>({{0, 1, 2}, {0, 3}, Mode::kMax},
                     {1, 9, -INFINITY, 5, NAN, -INFINITY, 5, NAN, -INFINITY}, 3, Outputs::kAll);
  ASSERT_TRUE(SameBits(result.out, {5, NAN, -INFINITY}));
  ASSERT_EQ(result.winners, std::vector<int32_t>({1, 1, 0}));
  CheckMaxOfSpecialValues<float>();
  CheckMaxOfSpecialValues<double>();
}

const std::vector<float> kRows = {0, 0, 1, 10, 2, 20, 3, 30, 4, 40};

std::vector<float> Forward(const Batch& batch, const std::vector<float>& matrix = kRows) {
  return RunPool(batch, matrix, 2, Outputs::kForwardOnly).out;
}

TEST(PoolTest, MeanDividesByTheWeightsAndSqrtnByTheirNorm) {
  ASSERT_EQ(Forward({{1, 3}, {0, 2}, Mode::kSum, {1, 3}}), Floats({10, 100}));
  ASSERT_EQ(Forward({{1, 3}, {0, 2}, Mode::kMean, {1, 3}}), Floats({2.5, 25}));
  ASSERT_TRUE(AllNear(Forward({{1, 3}, {0, 2}, Mode::kSqrtn, {1, 3}}), {3.16228, 31.6228}, 1e-5));
}

TEST(PoolTest, AZeroDivisorGivesZeros) {
  ASSERT_EQ(Forward({{1, 2}, {0, 2}, Mode::kMean, {1, -1}}), Floats({0, 0}));
  ASSERT_EQ(Forward({{1, 2}, {0, 2}, Mode::kSqrtn, {0, 0}}), Floats({0, 0}));
}

TEST(PoolTest, EmptyAndAllPaddingBagsAreZerosInEveryMode) {
  for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kSqrtn, Mode::kMax}) {
    ASSERT_TRUE(SameBits(Forward({{}, {0, 0, 0}, mode}), {0, 0, 0, 0}));
    ASSERT_TRUE(SameBits(Forward({{3, 3}, {0, 0, 2}, mode, {}, 3}), {0, 0, 0, 0}));
    ASSERT_TRUE(Forward({{}, {0}, mode}).empty());
  }
}

TEST(PoolTest, NeitherTheRowNorTheWeightOfPaddingIsRead) {
  ASSERT_EQ(Forward({{1, 0, 2}, {0, 3}, Mode::kMean, {1, NAN, 1}, 0}, {NAN, NAN, 2, 20, 4, 40}),
            Floats({3, 30}));
}

TEST(PoolTest, AnIndexOutOfRangeIsNamed) {
  for (const int64_t bad : {int64_t{5}, int64_t{-1}, (int64_t{1} << 32) + 1, INT64_MIN}) {
    ASSERT_ERROR(Code::kInvalidArgument, Text("indices[1] is ", bad), Forward({{1, bad}, {0, 2}}));
  }
}

TEST(PoolTest, TheFirstBadIndexIsNamedWhateverTheThreads) {
  std::vector<int64_t> ids(8 * RowsPerTask(2), 9);
  const int64_t first_bad = RowsPerTask(2) - 1;
  std::fill_n(ids.begin(), first_bad, 1);
  const Batch batch = Batch::Unpooled(ids);
  EveryWay([&](const Workers& workers) {
    EXPECT_ERROR(Code::kInvalidArgument, Text("indices[", first_bad, "] is 9"),
                 RunPool(batch, kRows, 2, Outputs::kAll, workers));
    return Numbers();
  });
}

TEST(PoolTest, Int32IndicesAreCheckedEvenWithoutColumns) {
  const int32_t ids[] = {4, -2};
  const auto pool = [&](const Matrix<float>& matrix, int64_t count) {
    std::vector<float> out(matrix.dim);
    PoolMatrix(matrix, ids, -1, {Bags::OfWidth(1, count)}, {out.data()}, {});
    return out;
  };
  ASSERT_EQ(pool({kRows.data(), 5, 2}, 1), Floats({4, 40}));
  ASSERT_TRUE(pool({kRows.data(), 5, 0}, 1).empty());
  ASSERT_ERROR(Code::kInvalidArgument, "indices[1] is -2", pool({kRows.data(), 5, 0}, 2));
  ASSERT_ERROR(Code::kInvalidArgument, "Split the matrix",
               pool({kRows.data(), kMaxRows + 1, 0}, 1));
}

TEST(PoolTest, SideOutputsNameBagsSizesAndWinningRows) {
  const Batch batch{{1, 4, 0, 0, 2}, {0, 3, 3, 4, 5}, Mode::kMax, {}, 0};
  const auto result = RunPool(batch, kRows, 2, Outputs::kAll);
  std::vector<int64_t> bag_of_id(5), sizes(4), winning_rows(8);
  DescribeBags(batch.View(), result.rows.data(), result.winners.data(), 2, bag_of_id.data(),
               sizes.data(), winning_rows.data());
  ASSERT_EQ(bag_of_id, Ints({0, 0, 0, 2, 3}));
  ASSERT_EQ(sizes, Ints({2, 0, 0, 1}));
  ASSERT_EQ(winning_rows, Ints({4, 4, -1, -1, -1, -1, 2, 2}));
}

}  // namespace
}  // namespace mxrec::testing
