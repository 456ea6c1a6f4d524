#include "cc/core/kernels/kernels.h"
#include "cc/core/table/host_table.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

const OptimizerTwin kMomentum = {"momentum", {{"momentum", 0.5}, {"nesterov", 0}}};

LookupRequest WithDefault(const float* row) {
  LookupRequest request;
  request.default_row = row;
  return request;
}

TEST(TableTest, ALookupStoresNothingAndReadsInitialValuesOrTheDefault) {
  TableOptions options = Options(2);
  options.initializer = {Initializer::Kind::kNormal, 0, 1};
  options.seed = 5;
  HostTable table(options);
  std::vector<float> initial(2);
  options.initializer.Fill(5, 42, 2, initial.data());
  const float default_row[] = {7, 8};
  ASSERT_EQ(Read(table, {42}), initial);
  ASSERT_EQ(Look(table, {{42, 43}, {0, 2}}, WithDefault(default_row)).out, Floats({14, 16}));
  ASSERT_EQ(table.stats().keys, 0);

  Train(table, {42}, {0, 0});
  ASSERT_EQ(Look(table, {{42}, {0, 1}}, WithDefault(default_row)).out, initial);
}

TEST(TableTest, EveryInt64IsAKeyOfItsOwn) {
  const std::vector<int64_t> keys = {
      1 << 24, (1 << 24) + 1, int64_t{1} << 53, (int64_t{1} << 53) + 1, INT64_MIN, INT64_MAX, 0,
      -1};
  HostTable table(Options(1));
  Train(table, keys, {1, 2, 3, 4, 5, 6, 7, 8});
  ASSERT_EQ(Read(table, keys), Floats({-1, -2, -3, -4, -5, -6, -7, -8}));
  ASSERT_EQ(Save(table).keys, keys);
}

TEST(TableTest, TheLookupsOfOneStepAreSummed) {
  HostTable table(Options(1));
  Apply(table, {Look(table, {{1}, {0, 1}}).Gradient(), Look(table, {{1, 2}, {0, 2}}).Gradient()});
  ASSERT_EQ(Read(table, {1, 2}), Floats({-2, -1}));
  ASSERT_EQ(table.stats().counters.step, 1);
}

TEST(TableTest, AssignKeepsOptimizerStateAndARepeatedKeysLastValues) {
  HostTable table(Options(1, kMomentum));
  Train(table, {1}, {2});
  Assign(table, {1, 2, 1, 2}, {10, 20, 30, 40});
  ASSERT_EQ(Save(table).values, Floats({30, 40}));
  ASSERT_EQ(Save(table).state, Floats({-2, 0}));
}

TEST(TableTest, AGradientForARemovedKeyStartsItAfreshAndSparesItsOldRowsNewOwner) {
  HostTable table(Options(1, kMomentum));
  Train(table, {1}, {8});
  const Looked looked = Look(table, {{1}, {0, 1}});
  Remove(table, {1});
  Assign(table, {2}, {50});
  ASSERT_EQ(Look(table, {{2}, {0, 1}}).rows, looked.rows);
  Apply(table, {looked.Gradient()});
  ASSERT_EQ(Read(table, {1, 2}), Floats({-1, 50}));
}

TEST(TableTest, AGradientFindsARowCreatedSinceItsLookup) {
  HostTable table(Options(1));
  const Looked looked = Look(table, {{1}, {0, 1}});
  Assign(table, {1}, {50});
  Apply(table, {looked.Gradient()});
  ASSERT_EQ(Save(table).values, Floats({49}));
}

TEST(TableTest, AGradientFindsItsKeyAfterAnImport) {
  HostTable table(Options(1));
  Assign(table, {1, 2}, {0, 0});
  const Looked looked = Look(table, {{1}, {0, 1}});
  Load(table, {{2, 1}, {20, 10}});
  Apply(table, {looked.Gradient()});
  ASSERT_EQ(Read(table, {1, 2}), Floats({9, 20}));
}

TEST(TableTest, PaddingIdxReadsZerosIsLeftOutOfBagsAndIsNeverStored) {
  TableOptions options = Options(1);
  options.padding_idx = 0;
  options.initializer.offset = 9;
  HostTable table(options);
  Assign(table, {2, 0, 4}, {2, 100, 4});
  ASSERT_EQ(Read(table, {0, 2, 5}), Floats({0, 2, 9}));
  const Looked looked = Look(table, {{2, 4, 0, 0, 0, 0}, {0, 4, 6}, Mode::kMean});
  ASSERT_EQ(looked.out, Floats({3, 0}));
  Apply(table, {looked.Gradient()});
  ASSERT_EQ(Save(table).keys, Ints({2, 4}));
  ASSERT_EQ(Save(table).values, Floats({1.5, 3.5}));
}

TableOptions WithPaddingKeys() {
  TableOptions options = Options(1, kMomentum);
  options.padding_keys = {7, 8, 7};
  options.padding_idx = -1;
  options.initializer.offset = 9;
  return options;
}

TEST(TableTest, PaddingKeysReadTheirOwnRowsUnpooledButAreLeftOutOfBags) {
  HostTable table(WithPaddingKeys());
  Assign(table, {7, 1}, {70, 10});
  const float default_row = -5;
  LookupRequest request = WithDefault(&default_row);
  request.pooled = false;
  ASSERT_EQ(Look(table, Batch::Unpooled({7, 8, -1, 1, 2}), request).out,
            Floats({70, 9, 0, 10, -5}));
  ASSERT_EQ(Read(table, {7, 8, -1, 1, 2}), Floats({70, 9, 0, 10, 9}));
  ASSERT_EQ(Look(table, {{7, 1, 8, 7}, {0, 3, 4}, Mode::kMean}).out, Floats({10, 0}));
}

TEST(TableTest, AnUnpooledPaddingKeyShiftsNoGatheredRow) {
  HostTable table(WithPaddingKeys());
  Assign(table, {7, 1}, {70, 10});
  const int64_t keys[] = {-1, 7, 1};
  std::vector<float> out(3), gathered(3);
  table.Lookup({keys, {Bags::OfWidth(3, 1)}, /*pooled=*/false},
               {out.data(), nullptr, nullptr, gathered.data()}, {});
  ASSERT_EQ(out, Floats({0, 70, 10}));
  ASSERT_EQ(gathered[2], 10);
}

TEST(TableTest, PaddingKeysAreNeverUpdatedEvenByAnOutdatedLookup) {
  TableOptions options = WithPaddingKeys();
  options.weight_decay = 0.5;
  HostTable table(options);
  Assign(table, {7, 1}, {70, 10});
  Train(table, {7, 8, -1}, {1, 1, 1});
  const Looked looked = Look(table, {{7, 8, -1}, {0, 3}});
  Remove(table, {1});
  Apply(table, {looked.Gradient()});
  ASSERT_EQ(Save(table).values, Floats({70}));
  ASSERT_EQ(Save(table).state, Floats({0}));
}

TEST(TableTest, SendCountLimitsTheDistinctKeysThatAreRead) {
  const HostTable table(WithPaddingKeys());
  LookupRequest request;
  request.send_count = 2;
  const Batch batch = Batch::Unpooled({1, 2, 1, -1, 7});
  ASSERT_EQ(Look(table, batch, request).out, Floats({9, 9, 9, 0, 0}));
  request.pooled = false;
  ASSERT_ERROR(Code::kInvalidArgument, "send_count to at least 3", Look(table, batch, request));
}

TableOptions WithCapacity(int64_t capacity) {
  TableOptions options = Options(1, kMomentum);
  options.capacity = capacity;
  options.capacity_argument = "device_vocabulary_size";
  options.padding_idx = -1;
  return options;
}

TEST(TableTest, RepeatedKeysAndPaddingTakeNoRoomAndRemovalMakesSome) {
  HostTable table(WithCapacity(2));
  Train(table, {1, 1, -1, 2, 2}, {1, 1, 1, 1, 1});
  Assign(table, {1, 2, 1, -1}, {1, 2, 3, 4});
  Remove(table, {2, 2, 9});
  Train(table, {3, 3}, {1, 1});
  ASSERT_EQ(Read(table, {1, 2, 3}), Floats({3, 0, -2}));
}

TEST(TableTest, ACallThatNeedsTooManyRowsChangesNothing) {
  HostTable table(WithCapacity(3));
  Train(table, {1, 2}, {1, 2});
  const Saved before = Save(table);
  const char* const words = "device_vocabulary_size=3, and this call needs 4 rows";
  ASSERT_ERROR(Code::kResourceExhausted, words, Train(table, {1, 3, 4, 3}, {1, 1, 1, 1}));
  ASSERT_ERROR(Code::kResourceExhausted, words, Assign(table, {1, 3, 4}, {1, 1, 1}));
  ASSERT_ERROR(Code::kResourceExhausted, words, Load(table, {{5, 6, 7, 8}, {1, 1, 1, 1}}));
  ASSERT_TRUE(Save(table) == before);
}

TEST(TableTest, ANonFiniteLearningRateChangesNothing) {
  HostTable table(Options(1, kMomentum));
  Train(table, {1}, {1});
  const Saved before = Save(table);
  for (const float rate : {NAN, INFINITY}) {
    ASSERT_ERROR(Code::kInvalidArgument, "learning rate", Train(table, {1, 2}, {1, 1}, rate));
  }
  ASSERT_TRUE(Save(table) == before);
}

TEST(TableTest, AStepThatFailsAfterCreatingRowsTakesThemBack) {
  HostTable table(Options(1, kMomentum));
  Train(table, {1}, {1});
  const Saved before = Save(table);
  Looked looked = Look(table, {{2, 3, 1}, {0, 3}});
  looked.rows[2] = 1000;
  ASSERT_ERROR(Code::kInvalidArgument, "past the last", Apply(table, {looked.Gradient()}));
  ASSERT_TRUE(Save(table) == before);
  Train(table, {4, 5}, {1, 1});
  ASSERT_EQ(Save(table).keys, Ints({1, 4, 5}));
}

TEST(TableTest, ADamagedImportChangesNothing) {
  HostTable table(WithCapacity(10));
  Train(table, {1}, {1});
  const Saved before = Save(table);
  ASSERT_ERROR(Code::kDataLoss, "key 5 appears twice", Load(table, {{5, 6, 5}, {1, 2, 3}}));
  ASSERT_ERROR(Code::kDataLoss, "step count is -1", Load(table, {{5}, {1}, {}, {-1}}));
  ASSERT_ERROR(Code::kDataLoss, "step count", Load(table, {{5}, {1}, {}, {INT64_MAX}}));
  ASSERT_ERROR(Code::kInvalidArgument, "padding_idx", Load(table, {{5, -1}, {1, 2}}));
  ASSERT_TRUE(Save(table) == before);
}

TEST(TableTest, AnImportWithoutStateStartsTheOptimizerAfresh) {
  HostTable table(
      Options(2, {"rowwise_adagrad", {{"initial_accumulator_value", 3}, {"epsilon", 0}}}));
  Train(table, {1, 2}, {1, 1, 1, 1});
  Load(table, {{1}, {5, 6}});
  ASSERT_EQ(Save(table).values, Floats({5, 6}));
  ASSERT_EQ(Save(table).state, Floats({3}));
}

TEST(TableTest, ATableWithAnotherSeedResumesExactlyFromAnExport) {
  TableOptions options =
      Options(1, {"adam", {{"beta_1", 0.9}, {"beta_2", 0.99}, {"epsilon", 1e-7}}});
  options.initializer = {Initializer::Kind::kUniform, 0, 1};
  HostTable original(options);
  options.seed = 99;
  HostTable resumed(options);
  Train(original, {1, 2}, {1, -2});
  Train(original, {2, 3}, {3, 4});
  Load(resumed, Save(original));
  for (Table* table : {&original, &resumed}) Train(*table, {1, 4, 2}, {5, 6, 7});
  ASSERT_TRUE(Save(resumed) == Save(original));
}

TEST(TableTest, ADimOutOfRangeIsNamed) {
  for (const int dim : {-1, 0, kMaxTableDim + 1}) {
    ASSERT_ERROR(Code::kInvalidArgument, Text("'items' has dim ", dim), HostTable{Options(dim)});
  }
}

}  // namespace
}  // namespace mxrec::testing
