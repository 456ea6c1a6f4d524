// The GPU's bags, against scalar twins and the CPU's kernels.
#include "cc/core/cuda/device_bags.h"

#include <cmath>

#include "cc/core/kernels/long_sums.h"
#include "cc/core/pooling/pool_gradient.h"
#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/on_device.h"
#include "cc/core/testing/test.h"

namespace mxrec::testing {
namespace {

// Both sides of each pack width, and rows of more packs than a dot product has threads.
constexpr int kDims[] = {0, 1, 3, 4, 5, 8, 12, 16, 33, 72, 520};
constexpr int64_t kRows = 20;
// No test expects this value, so one that is left unwritten shows.
constexpr int kUnwritten = 77777;
constexpr double kTolerance = 1e-5;

gpu::DeviceBags Device() { return gpu::DeviceBags(TheDevice()); }

Reduction<float> ReductionOn(OnDevice& arrays, const Batch& batch) {
  return {batch.View(), batch.mode, arrays.In(batch.weights)};
}

// Any bits that make a number below 1 in size, subnormal ones included.
template <class T>
std::vector<T> SmallValues(Random& random, int64_t size) {
  if constexpr (std::is_same_v<T, float>) {
    return random.Values(size);
  } else {
    std::vector<T> values(size);
    for (T& value : values) {
      do value.bits = random.Bits();
      while (!(std::abs(ValueOf(value)) < 1));
    }
    return values;
  }
}

struct Forward {
  Forward(const Batch& batch, int dim)
      : out(batch.bags() * dim, kUnwritten),
        gathered(batch.size() * dim, kUnwritten),
        rows(batch.size(), kUnwritten),
        winners(batch.mode == Mode::kMax ? out.size() : 0, kUnwritten) {}

  PoolOutputs<float> Outputs() {
    return {out.data(), rows.data(), DataOrNull(winners), gathered.data()};
  }
  PoolOutputs<float> Outputs(OnDevice& arrays) {
    return {arrays.Out(out), arrays.Out(rows), arrays.Out(winners), arrays.Out(gathered)};
  }
  BagGradient<float> Gradient(OnDevice& arrays, const Batch& batch,
                              const std::vector<float>& upstream) const {
    return {ReductionOn(arrays, batch), arrays.In(rows), arrays.In(winners), arrays.In(upstream)};
  }

  std::vector<float> out, gathered;
  std::vector<Row> rows;
  std::vector<int32_t> winners;
};

template <class T>
Matrix<T> MatrixOn(OnDevice& arrays, Matrix<T> matrix) {
  if (matrix.values == nullptr) return matrix;
  matrix.values = arrays.In(std::vector(matrix.values, matrix.values + matrix.rows * matrix.dim));
  return matrix;
}

template <class Index = int64_t, class T>
Forward PoolOnDevice(const Batch& batch, const Matrix<T>& matrix, int skew = 0) {
  Forward forward(batch, matrix.dim);
  OnDevice arrays(skew);
  Device().PoolMatrix(
      MatrixOn(arrays, matrix), arrays.In(std::vector<Index>(batch.ids.begin(), batch.ids.end())),
      batch.padding.value_or(-1), ReductionOn(arrays, batch), forward.Outputs(arrays));
  arrays.Finish();
  return forward;
}

template <class T>
Forward PoolOnHost(const Batch& batch, const Matrix<T>& matrix) {
  Forward forward(batch, matrix.dim);
  PoolMatrix(matrix, batch.ids.data(), batch.padding.value_or(-1), batch.Reduce(),
             forward.Outputs(), {});
  return forward;
}

void CheckSame(const Forward& actual, const Forward& expected) {
  CHECK_SAME_BITS(actual.out, expected.out);
  CHECK_SAME_BITS(actual.gathered, expected.gathered);
  CHECK_EQ(actual.rows, expected.rows);
  CHECK_EQ(actual.winners, expected.winners);
}

struct Slices {
  std::vector<int64_t> rows;
  std::vector<float> values;
};

Slices GradientOnDevice(OnDevice& arrays, const BagGradient<float>& gradient, int64_t rows, int dim,
                        bool by_frequency = false) {
  Slices slices;
  Device().MatrixGradient(gradient, rows, dim, by_frequency, [&](int64_t count) {
    slices = {std::vector<int64_t>(count, kUnwritten), std::vector<float>(count * dim, kUnwritten)};
    return RowSlices<float>{arrays.Out(slices.rows), arrays.Out(slices.values)};
  });
  arrays.Finish();
  return slices;
}

std::vector<float> WeightsGradientOnDevice(const Batch& batch, const Forward& forward,
                                           const std::vector<float>& upstream, int dim,
                                           int skew = 0) {
  OnDevice arrays(skew);
  std::vector<float> out(batch.size(), kUnwritten);
  Device().WeightsGradient(forward.Gradient(arrays, batch, upstream), arrays.In(forward.gathered),
                           dim, arrays.Out(out));
  arrays.Finish();
  return out;
}

void CheckGradient(const Batch& batch, const Forward& forward, const std::vector<float>& upstream,
                   int64_t rows, int dim, bool by_frequency, double tolerance) {
  OnDevice arrays;
  BagGradient<float> gradient = forward.Gradient(arrays, batch, upstream);
  gradient.scale = 0.5;
  std::map<int64_t, Numbers> sums;
  AddGradientTwin(batch, forward.winners, upstream, dim, gradient.scale, sums);
  std::vector<int64_t> expected_rows;
  Numbers expected;
  for (const auto& [row, sum] : sums) {
    expected_rows.push_back(row);
    const int64_t count = by_frequency ? std::count(batch.ids.begin(), batch.ids.end(), row) : 1;
    for (const double x : sum) expected.push_back(x / count);
  }
  const Slices slices = GradientOnDevice(arrays, gradient, rows, dim, by_frequency);
  CHECK_EQ(slices.rows, expected_rows);
  CHECK_NEAR(tolerance, slices.values, expected);
  CHECK_SAME_BITS(GradientOnDevice(arrays, gradient, rows, dim, by_frequency).values,
                  slices.values);
}

// Calls check(batch, values, matrix) for every width and kind of batch, and for batches of nothing.
template <class T = float, class Check>
void ForEveryCase(const Check& check) {
  Random random(1);
  for (const int dim : kDims) {
    const std::vector<T> values = SmallValues<T>(random, kRows * dim);
    std::vector<Batch> batches = EveryKindOfBatch(random, dim > 100 ? 9 : 70, kRows);
    for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kSqrtn, Mode::kMax}) {
      batches.push_back({{}, {0}, mode});
      batches.push_back({{}, {0, 0, 0}, mode});
      batches.push_back({{3, 3, 3}, {0, 1, 3}, mode, {}, 3});
    }
    for (const Batch& batch : batches) {
      const Case name(batch.Describe(), ", dim ", dim);
      check(batch, values, Matrix<T>{values.data(), kRows, dim});
    }
  }
}

template <class T>
void CheckForward() {
  ForEveryCase<T>([](const Batch& batch, const std::vector<T>& values, const Matrix<T>& matrix) {
    const Forward forward = PoolOnDevice(batch, matrix);
    const Numbers gathered = GatherTwin(batch, values, matrix.dim);
    const Pooled twin = PoolTwin(batch, gathered, matrix.dim);
    CHECK_NEAR(kTolerance, forward.out, twin.out);
    CHECK_EQ(forward.winners, twin.winners);
    CHECK_SAME_BITS(forward.gathered, gathered);
    CheckSame(forward, PoolOnHost(batch, matrix));
    CheckSame(PoolOnDevice<int32_t>(batch, matrix), forward);

    std::vector<float> alone(forward.out.size(), kUnwritten);
    OnDevice arrays;
    Device().PoolMatrix(MatrixOn(arrays, matrix), arrays.In(batch.ids), batch.padding.value_or(-1),
                        ReductionOn(arrays, batch), {arrays.Out(alone)});
    arrays.Finish();
    CHECK_SAME_BITS(alone, forward.out);
  });
}

TEST(FloatsPoolLikeTheTwinAndToTheBitsOfTheCpu) { CheckForward<float>(); }
TEST(HalvesPoolLikeTheTwinAndToTheBitsOfTheCpu) { CheckForward<Half>(); }
TEST(BFloat16sPoolLikeTheTwinAndToTheBitsOfTheCpu) { CheckForward<BFloat16>(); }

TEST(TiesInfinitiesAndNansPoolAsOnTheCpu) {
  Random random(2);
  constexpr float kOdd[] = {0.0f, -0.0f, 1, 1, -1, INFINITY, -INFINITY, -INFINITY, NAN};
  for (const int dim : {3, 8}) {
    std::vector<float> values(kRows * dim);
    for (float& value : values) value = kOdd[random.Below(std::size(kOdd))];
    // Row 0 is the padding, and is what a thread reads in its place: it must leave no trace.
    std::fill_n(values.begin(), dim, NAN);
    for (Batch& batch : EveryKindOfBatch(random, 70, kRows)) {
      const Case name(batch.Describe(), ", dim ", dim);
      for (size_t i = 0; i < batch.weights.size(); ++i) {
        if (batch.IsPadding(i)) batch.weights[i] = NAN;
      }
      const Matrix<float> matrix{values.data(), kRows, dim};
      CheckSame(PoolOnDevice(batch, matrix), PoolOnHost(batch, matrix));
    }
  }
}

TEST(LongBagsAreSummedInBlocksAsOnTheCpu) {
  Random random(8);
  for (const int dim : {3, 8}) {
    const std::vector<float> values = random.Values(kRows * dim);
    const Matrix<float> matrix{values.data(), kRows, dim};
    for (Batch& batch : EveryKindOfBatch(random, 6, kRows)) {
      const Case name(batch.Describe(), ", dim ", dim);
      for (const int64_t size : {kLongSum, kLongSum + 1, 0, 20 * kSumBlock, 30011, 2}) {
        // One long bag is all padding, and another begins with whole blocks of it.
        for (int64_t i = 0; i < size; ++i) {
          batch.ids.push_back(size == 20 * kSumBlock || i < 600 ? 0 : random.Below(kRows));
          if (!batch.weights.empty()) batch.weights.push_back(1.5 + random.Values(1)[0]);
        }
        batch.offsets.push_back(batch.size());
      }
      const Forward actual = PoolOnDevice(batch, matrix), expected = PoolOnHost(batch, matrix);
      // The CPU's blocks are of the ids that are not padding.
      CHECK_NEAR(batch.padding || !batch.weights.empty() ? 1e-4 : 0, actual.out, expected.out);
      CHECK_EQ(actual.winners, expected.winners);
      CheckGradient(batch, actual, random.Values(actual.out.size()), kRows, dim, false, 1e-4);
    }
  }
}

TEST(TheMeanOfAMillionEqualValuesIsThatValue) {
  const float tenth = 0.1;
  const Batch batch{std::vector<int64_t>(1000000), {0, 1000000}, Mode::kMean};
  CHECK_NEAR(1e-6, PoolOnDevice(batch, Matrix<float>{&tenth, 1, 1}).out, {0.1});
}

TEST(TheMatrixGradientIsTheTwinsAndHasTheSameBitsEachTime) {
  Random random(3);
  ForEveryCase([&](const Batch& batch, const std::vector<float>&, const Matrix<float>& matrix) {
    const Forward forward = PoolOnDevice(batch, matrix);
    const std::vector<float> upstream = random.Values(forward.out.size());
    for (const bool by_frequency : {false, true}) {
      CheckGradient(batch, forward, upstream, kRows, matrix.dim, by_frequency, kTolerance);
    }
  });
}

// The terms are small integers, so any order of adding is exact, and one lost or repeated shows.
TEST(RunsAroundEveryBoundaryOfTheTreeAreSummedExactly) {
  constexpr int64_t kBlock = gpu::kFanIn, kLevel = kBlock * gpu::kFanIn;
  Random random(4);
  for (const int64_t before : {int64_t{0}, int64_t{1}, kBlock - 1, kBlock}) {
    for (const int64_t size : {kBlock, 2 * kBlock, kLevel, kLevel + kBlock, 2 * kLevel + kBlock,
                               kLevel * gpu::kFanIn + kBlock}) {
      for (const int64_t hot : {size - 1, size, size + 1}) {
        const int dim = hot % 2 == 0 ? 4 : 1;
        const Case name(hot, " terms after ", before, ", dim ", dim);
        std::vector<int64_t> ids(hot, 1);
        ids.insert(ids.end(), before, 0);
        ids.insert(ids.end(), before == 1 ? 0 : kLevel + 2 * kBlock, 2);
        const Batch batch = Batch::Unpooled(ids);
        Forward forward(batch, 0);
        forward.rows.assign(ids.begin(), ids.end());
        std::vector<float> upstream(ids.size() * dim);
        for (float& value : upstream) value = 1 + random.Below(8);
        CheckGradient(batch, forward, upstream, 3, dim, false, 0);
      }
    }
  }
}

TEST(TheSortSeesEveryBitOfARowAndPutsPaddingLast) {
  for (const int64_t rows : {int64_t{1}, int64_t{255}, int64_t{256}, int64_t{1} << 31, kMaxRows}) {
    const Case name(rows, " rows");
    Batch batch = Batch::Unpooled({rows - 1, kLeftOut, 0, rows / 2, kLeftOut, rows - 1, 0});
    batch.padding = kLeftOut;
    Forward forward(batch, 0);
    forward.rows.assign(batch.ids.begin(), batch.ids.end());
    CheckGradient(batch, forward, {1, 2, 4, 8, 16, 32, 64}, rows, 1, false, 0);
  }
}

TEST(TheWeightsGradientIsTheTwins) {
  Random random(5);
  ForEveryCase([&](const Batch& batch, const std::vector<float>&, const Matrix<float>& matrix) {
    if (batch.weights.empty()) return;
    const Forward forward = PoolOnDevice(batch, matrix);
    const std::vector<float> upstream = random.Values(forward.out.size());
    CHECK_NEAR(2e-4, WeightsGradientOnDevice(batch, forward, upstream, matrix.dim),
               WeightsGradientTwin(batch, forward.gathered, upstream, matrix.dim));
  });
}

TEST(BagsAreDescribedAsOnTheCpuWhateverTheWinners) {
  ForEveryCase([](const Batch& batch, const std::vector<float>&, const Matrix<float>& matrix) {
    Forward forward = PoolOnDevice(batch, matrix);
    if (!forward.winners.empty()) forward.winners.back() = batch.size();
    std::vector<int64_t> actual(batch.size() + batch.bags() + forward.winners.size(), kUnwritten);
    std::vector<int64_t> expected = actual;
    const int64_t ids = batch.size(), bags = batch.bags();
    OnDevice arrays;
    int64_t* out = arrays.Out(actual);
    Device().DescribeBags(batch.View(), arrays.In(forward.rows), arrays.In(forward.winners),
                          matrix.dim, out, out + ids, out + ids + bags);
    arrays.Finish();
    out = expected.data();
    DescribeBags(batch.View(), forward.rows.data(), DataOrNull(forward.winners), matrix.dim, out,
                 out + ids, out + ids + bags);
    CHECK_EQ(actual, expected);
  });
}

TEST(BagsOfOneWidthNeedNoOffsets) {
  Random random(6);
  const std::vector<float> values = random.Values(kRows * 4);
  const Matrix<float> matrix{values.data(), kRows, 4};
  for (const int64_t width : {0, 1, 5}) {
    Batch batch{{}, {0, width, 2 * width, 3 * width}, Mode::kMean};
    for (int64_t i = 0; i < 3 * width; ++i) batch.ids.push_back(random.Below(kRows));
    const Reduction<float> reduction{Bags::OfWidth(3, width), batch.mode};
    Forward forward(batch, 4);
    OnDevice arrays;
    Device().PoolMatrix(MatrixOn(arrays, matrix), arrays.In(batch.ids), -1, reduction,
                        forward.Outputs(arrays));
    arrays.Finish();
    CheckSame(forward, PoolOnHost(batch, matrix));

    BagGradient<float> gradient = forward.Gradient(arrays, batch, random.Values(3 * 4));
    const Slices expected = GradientOnDevice(arrays, gradient, kRows, 4);
    gradient.reduction = reduction;
    CHECK_SAME_BITS(GradientOnDevice(arrays, gradient, kRows, 4).values, expected.values);
  }
}

// A GPU faults on a misaligned pack, and so does the CPU under `--config=asan`.
TEST(ArraysMayStartAtAnyAddress) {
  Random random(7);
  constexpr int kDim = 8;
  const std::vector<float> values = random.Values(kRows * kDim);
  const Matrix<float> matrix{values.data(), kRows, kDim};
  for (const Batch& batch : EveryKindOfBatch(random, 20, kRows)) {
    const Case name(batch.Describe());
    const Forward forward = PoolOnDevice(batch, matrix, /*skew=*/1);
    CheckSame(forward, PoolOnHost(batch, matrix));

    const std::vector<float> upstream = random.Values(forward.out.size());
    OnDevice odd(1), even;
    CHECK_SAME_BITS(
        GradientOnDevice(odd, forward.Gradient(odd, batch, upstream), kRows, kDim).values,
        GradientOnDevice(even, forward.Gradient(even, batch, upstream), kRows, kDim).values);
    if (batch.weights.empty()) continue;
    CHECK_NEAR(1e-4, WeightsGradientOnDevice(batch, forward, upstream, kDim, /*skew=*/1),
               WeightsGradientTwin(batch, forward.gathered, upstream, kDim));
  }
}

TEST(TheFirstBadIndexIsNamedAndNothingOutsideIsRead) {
  const std::vector<float> values(kRows * 4);
  const Matrix<float> matrix{values.data(), kRows, 4};
  for (const int64_t bad : {int64_t{-1}, kRows, int64_t{1} << 32, int64_t{kLeftOut}, INT64_MIN}) {
    const Batch batch = Batch::Unpooled({1, bad, 2, -5});
    const std::string words = Text("indices[1] is ", bad, ", but weight has 20 rows");
    CHECK_FAILS(Code::kInvalidArgument, words, PoolOnHost(batch, matrix));
    CHECK_FAILS(Code::kInvalidArgument, words, PoolOnDevice(batch, matrix));
  }
  CHECK_FAILS(Code::kInvalidArgument, "indices[2] is -1,",
              PoolOnDevice<int32_t>(Batch::Unpooled({0, 1, -1}), matrix));
  const Batch one = Batch::Unpooled({0});
  CHECK_FAILS(Code::kInvalidArgument, "weight has 0 rows",
              PoolOnDevice(one, Matrix<float>{nullptr, 0, 4}));
  CHECK_FAILS(Code::kInvalidArgument, "Split the matrix",
              PoolOnDevice(one, Matrix<float>{nullptr, kMaxRows + 1, 4}));
}

TEST(AGradientOfARowOutsideTheMatrixIsRefused) {
  const Batch batch = Batch::Unpooled({0, 0});
  for (const Row stray : {Row{kRows}, kNoRow}) {
    Forward forward(batch, 4);
    forward.rows = {1, stray};
    OnDevice arrays;
    CHECK_FAILS(Code::kInvalidArgument, "past the last, 19",
                GradientOnDevice(arrays, forward.Gradient(arrays, batch, forward.out), kRows, 4));
  }
}

}  // namespace
}  // namespace mxrec::testing
