#include "cc/core/training/ledger.h"

#include <cmath>
#include <numeric>
#include <thread>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"
#include "cc/core/training/gradient_norm.h"
#include "cc/core/training/ledger_state.h"
#include "cc/core/training/step.h"

namespace mxrec::testing {
namespace {

struct Ticket {
  std::vector<float> floats = std::vector<float>(kTicketSize);
};

template <class Combine>
Ticket Zip(Ticket a, const Ticket& b, Combine combine) {
  std::transform(a.floats.begin(), a.floats.end(), b.floats.begin(), a.floats.begin(), combine);
  return a;
}

Ticket operator+(const Ticket& a, const Ticket& b) { return Zip(a, b, std::plus<float>()); }
Ticket operator*(float scale, Ticket ticket) {
  for (float& value : ticket.floats) value *= scale;
  return ticket;
}

constexpr int64_t kEntryBytes = 100;
constexpr StepContext kAccumulating = {/*loss_scale=*/1,
                                       /*accumulation_steps=*/2};

// A table under SGD at rate 1, so that each row is minus the sum of its gradients.
struct SgdTable {
  explicit SgdTable(TableOptions options = Options(1), int64_t max_bytes = 1 << 30)
      : table(std::move(options)), ledger(table, max_bytes) {}

  Ticket Record(Batch batch, std::vector<float> upstream, int64_t bytes = kEntryBytes) {
    const auto looked = std::make_shared<Looked>(Look(table, std::move(batch)));
    looked->upstream = std::move(upstream);
    newest = looked;
    Ticket ticket{std::vector<float>(kTicketSize, 3)};
    ledger.Record(looked->Gradient(), looked, bytes, ticket.floats.data());
    return ticket;
  }
  Ticket Record(int64_t key, float gradient = 1, int64_t bytes = kEntryBytes) {
    return Record(Batch::Unpooled({key}), {gradient}, bytes);
  }

  StepOutcome Step(const Ticket& ticket, const StepContext& context = {}, float rate = 1) {
    return StepTables({{&ledger, ticket.floats.data(), rate}}, context, {})[0];
  }

  void CheckRefused(const Ticket& ticket) {
    const Saved before = Save(table);
    const int64_t bytes = ledger.bytes();
    ASSERT_ERROR(Code::kFailedPrecondition, "does not hold", Step(ticket));
    ASSERT_TRUE(Save(table) == before);
    ASSERT_EQ(ledger.bytes(), bytes);
  }

  HostTable table;
  Ledger ledger;
  std::weak_ptr<const void> newest;  // the arrays of the last gradient offered
};

TEST(LedgerTest, AGradientIsPendingUntilItsTicketIsApplied) {
  SgdTable sgd;
  const Ticket ticket = sgd.Record(1, 3);
  ASSERT_EQ(sgd.table.stats().keys, 0);
  ASSERT_EQ(sgd.ledger.bytes(), kEntryBytes);
  ASSERT_FALSE(sgd.newest.expired());
  ASSERT_EQ(sgd.Step(ticket, {}, /*rate=*/0.5), StepOutcome::kApplied);
  ASSERT_EQ(Read(sgd.table, {1}), Floats({-1.5}));
  ASSERT_EQ(sgd.ledger.bytes(), 0);
  ASSERT_TRUE(sgd.newest.expired());
}

TEST(LedgerTest, ASumOfTicketsIsOneStepOverTheGradientsThatItNames) {
  SgdTable sgd;
  const Ticket a = sgd.Record(1, 1), b = sgd.Record(1, 10), c = sgd.Record(2),
               other = sgd.Record(3);
  sgd.Step(2 * a + b + -0.5 * c + a);
  ASSERT_EQ(Read(sgd.table, {1, 2, 3}), Floats({-13, 0.5, 0}));
  ASSERT_EQ(sgd.table.stats().counters.step, 1);
  sgd.Step(other);
  ASSERT_EQ(Read(sgd.table, {1, 2, 3}), Floats({-13, 0.5, -1}));
}

TEST(LedgerTest, ATicketSurvivesRepeatedScalingOfAnySize) {
  SgdTable sgd;
  Random random(1);
  for (int key = 0; key < 500; ++key) {
    float weight = std::ldexp(1, random.Below(120) - 60);
    Ticket ticket = weight * sgd.Record(key, 1 / weight);
    weight = 1;
    for (const float value : random.Values(6)) {
      const float factor = value + (value < 0 ? -0.5 : 0.5);
      ticket = factor * ticket;
      weight *= factor;
    }
    sgd.Step(ticket);
    ASSERT_TRUE(AllNear(Read(sgd.table, {key}), {-weight}, 1e-6));
  }
}

TEST(LedgerTest, ANegativeWeightIsReadAsReleaseTwoAccumulatedIt) {
  SgdTable sgd;
  Ticket a = 3 * sgd.Record(1);
  std::rotate(a.floats.begin(), a.floats.begin() + 2, a.floats.begin() + 4);
  sgd.Step(a + 2 * sgd.Record(2));
  ASSERT_EQ(Read(sgd.table, {1, 2}), Floats({3, -2}));
}

Ticket WithNorm(const SgdTable& sgd, const Ticket& ticket) {
  Ticket copy;
  CopyWithNorm(sgd.ledger, ticket.floats.data(), copy.floats.data(), {});
  return copy;
}

double NormOf(const Ticket& ticket) {
  const Numbers x = ticket.floats;
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

TEST(LedgerTest, ATicketWithANormHasThatOfItsGradientSummedByKey) {
  for (const float size : {1e-5f, 1.0f, 1e15f}) {
    SCOPED_TRACE(Text("size ", size));
    TableOptions options = Options(1);
    options.padding_idx = 0;
    SgdTable sgd(options);
    const Ticket sum = sgd.Record(Batch::Unpooled({1, 2, 0, 1}), {size, size, 9 * size, size}) +
                       -2 * sgd.Record(Batch::Unpooled({2, 1}), {-1.5f * size, -0.5f * size});
    const Ticket sized = WithNorm(sgd, WithNorm(sgd, sum));
    ASSERT_TRUE(AllNear({NormOf(sized) / size}, {5}, 1e-6));
    ASSERT_EQ(sgd.table.stats().keys, 0);
    sgd.Step(0.2f / size * sized);
    ASSERT_TRUE(AllNear(Read(sgd.table, {1, 2}), {-0.6, -0.8}, 1e-6));
    ASSERT_EQ(WithNorm(sgd, sum).floats, sum.floats);
  }
}

TEST(LedgerTest, ATicketWhoseValuesWereClippedIsRefused) {
  SgdTable sgd;
  const Ticket sized = WithNorm(sgd, sgd.Record(1, 1000));
  for (const float limit : {999.0f, 1.0f, 1e-3f}) {
    const Ticket clipped = Zip(sized, sized, [&](float x, float) { return std::min(x, limit); });
    ASSERT_ERROR(Code::kFailedPrecondition, "Set clipvalue", sgd.Step(clipped));
  }
  sgd.Step(sized);
  ASSERT_EQ(Read(sgd.table, {1}), Floats({-1000}));
}

TEST(LedgerTest, GradientsAreSummedInTheOrderOfRecordingWhereverTheSlotsWrap) {
  SgdTable sgd;
  for (int i = 0; i < kTicketSlots - 2; ++i) sgd.Record(0);
  // Only in this order does the 1 outlive the rounding.
  const Ticket a = sgd.Record(1, 1e10), b = sgd.Record(1, -1e10), c = sgd.Record(1, 1);
  sgd.Step(c + b + a);
  ASSERT_EQ(Read(sgd.table, {1}), Floats({-1}));
}

TEST(LedgerTest, ZerosAreNoStep) {
  SgdTable sgd;
  const Ticket ticket = sgd.Record(1);
  ASSERT_EQ(sgd.Step(0 * ticket), StepOutcome::kNothingToApply);
  ASSERT_EQ(sgd.table.stats().counters.step, 0);
  ASSERT_EQ(sgd.Step(ticket), StepOutcome::kApplied);
}

TEST(LedgerTest, AUsedTicketIsRefusedAndSpoilsNoOther) {
  SgdTable sgd;
  const Ticket used = sgd.Record(1), fresh = sgd.Record(2);
  sgd.Step(used);
  sgd.CheckRefused(used);
  sgd.CheckRefused(used + fresh);
  sgd.Step(fresh);
  ASSERT_EQ(Read(sgd.table, {1, 2}), Floats({-1, -1}));
}

TEST(LedgerTest, AStaleTicketNeverNamesALaterGradientInItsSlot) {
  SgdTable sgd(Options(1), 4 * kEntryBytes);
  const Ticket stale = sgd.Record(1);
  for (int lap = 0; lap < 8; ++lap) {
    Ticket latest;
    for (int i = 0; i < kTicketSlots; ++i) latest = sgd.Record(2);
    ASSERT_TRUE(stale.floats[0] != 0 && latest.floats[0] != 0);
    sgd.CheckRefused(stale);
    sgd.CheckRefused(stale + latest);
    ASSERT_EQ(sgd.Step(latest), StepOutcome::kApplied);
  }
}

TEST(LedgerTest, AnotherTablesTicketIsRefused) {
  TableOptions options = Options(1);
  options.name = "users";
  SgdTable items, users(options);
  const Ticket of_items = items.Record(1), of_users = users.Record(1);
  items.CheckRefused(of_users);
  users.CheckRefused(of_items);
}

TEST(LedgerTest, TheTicketOfAnotherTableWithTheSameNameIsRefused) {
  SgdTable sgd, namesake;
  sgd.Record(1);
  sgd.CheckRefused(namesake.Record(2));
}

TEST(LedgerTest, ATicketThatWasClippedOrShiftedIsRefused) {
  SgdTable sgd;
  const Ticket ticket = sgd.Record(1);
  sgd.CheckRefused(
      Zip(ticket, ticket, [](float x, float) { return std::clamp(x, -1e-9f, 1e-9f); }));
  const Ticket shifted = Zip(ticket, ticket, [](float x, float) { return x + 1e-7f; });
  ASSERT_ERROR(Code::kFailedPrecondition, "changed value by value", sgd.Step(shifted));
}

TEST(LedgerTest, AGradientExpiresOnceTheTableHasTakenEnoughStepsWithoutIt) {
  SgdTable sgd;
  const Ticket in_time = sgd.Record(1), late = sgd.Record(2);
  for (int step = 1; step < Ledger::kMaxAge; ++step) sgd.Step(sgd.Record(3));
  ASSERT_EQ(sgd.Step(in_time), StepOutcome::kApplied);
  ASSERT_EQ(sgd.ledger.bytes(), 0);
  sgd.CheckRefused(late);
}

TEST(LedgerTest, TheOldestGradientMakesWayWhenEverySlotIsTaken) {
  SgdTable sgd;
  const Ticket oldest = sgd.Record(1), second = sgd.Record(2);
  for (int i = 2; i <= kTicketSlots; ++i) sgd.Record(3);
  ASSERT_EQ(sgd.ledger.bytes(), kTicketSlots * kEntryBytes);
  sgd.CheckRefused(oldest);
  sgd.Step(second);
  ASSERT_EQ(Save(sgd.table).keys, Ints({2}));
}

TEST(LedgerTest, TheOldestGradientsMakeWayToKeepWithinTheBytes) {
  SgdTable sgd(Options(1), 2 * kEntryBytes);
  const Ticket a = sgd.Record(1);
  const std::weak_ptr<const void> arrays_of_a = sgd.newest;
  const Ticket b = sgd.Record(2), c = sgd.Record(3);
  ASSERT_EQ(sgd.ledger.bytes(), 2 * kEntryBytes);
  ASSERT_TRUE(arrays_of_a.expired());
  sgd.CheckRefused(a);
  sgd.Step(b + c);
  ASSERT_EQ(Save(sgd.table).keys, Ints({2, 3}));
}

TEST(LedgerTest, TheNewestGradientStaysHoweverLargeItIs) {
  SgdTable sgd(Options(1), kEntryBytes);
  const Ticket small = sgd.Record(1), huge = sgd.Record(2, 1, 50 * kEntryBytes);
  sgd.CheckRefused(small);
  ASSERT_EQ(sgd.Step(huge), StepOutcome::kApplied);
}

TEST(LedgerTest, ANonFiniteGradientOrTicketSkipsTheWholeStep) {
  SgdTable sgd;
  const Ticket good = sgd.Record(1);
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const Ticket ticket = sgd.Record(2, bad);
    ASSERT_TRUE(std::isnan(ticket.floats[0]) && sgd.newest.expired());
    ASSERT_EQ(sgd.Step(good + ticket), StepOutcome::kNotFinite);
    ASSERT_EQ(sgd.Step(bad * good), StepOutcome::kNotFinite);
  }
  ASSERT_EQ(sgd.ledger.skipped_steps(), 6);
  ASSERT_TRUE(Save(sgd.table) == Saved());
}

TEST(LedgerTest, AStepThatTheTableRefusesKeepsItsGradients) {
  TableOptions options = Options(1);
  options.capacity = 1;
  SgdTable sgd(options);
  Assign(sgd.table, {9}, {0});
  const Ticket ticket = sgd.Record(1);
  ASSERT_ERROR(Code::kResourceExhausted, "2 rows", sgd.Step(ticket));
  Remove(sgd.table, {9});
  sgd.Step(ticket);
  ASSERT_EQ(Read(sgd.table, {1}), Floats({-1}));
}

TEST(LedgerTest, GradientsAreDividedByTheLossScaleAndTheAccumulatedSteps) {
  SgdTable sgd;
  const StepContext context = {/*loss_scale=*/1024, /*accumulation_steps=*/2};
  const Ticket first = sgd.Record(1, 1024);
  ASSERT_EQ(sgd.Step(Ticket(), context), StepOutcome::kNothingToApply);
  sgd.Step(first + sgd.Record(1, 2048), context);
  ASSERT_EQ(Read(sgd.table, {1}), Floats({-1.5}));
}

StepContext Dynamic(float loss_scale, int64_t scaler = 1) { return {loss_scale, 3, scaler}; }

TEST(LedgerTest, UnderADynamicScaleEachGradientIsDividedByThatOfItsOwnStep) {
  SgdTable sgd;
  const Ticket first = sgd.Record(1, 3 * 8);
  sgd.Step(Ticket(), Dynamic(8));
  const Ticket second = sgd.Record(2, 3 * 4);
  sgd.Step(Ticket(), Dynamic(4));
  sgd.Step(first + second + sgd.Record(3, 3 * 2), Dynamic(2));
  ASSERT_TRUE(AllNear(Read(sgd.table, {1, 2, 3}), {-1, -1, -1}, 1e-6));
}

TEST(LedgerTest, AGradientAccumulatedByAnotherDynamicScalerIsAnError) {
  SgdTable sgd;
  const Ticket ticket = sgd.Record(1);
  sgd.Step(Ticket(), Dynamic(8, 1));
  ASSERT_ERROR(Code::kFailedPrecondition, "two accumulating optimizers",
               sgd.Step(ticket, Dynamic(8, 2)));
}

TEST(LedgerTest, OnlyGradientsThatAnAccumulatingStepHasPassedAreExported) {
  SgdTable sgd;
  sgd.Record(1);
  sgd.Step(Ticket());
  ASSERT_TRUE(ExportAccumulated(sgd.ledger).entries.empty());
  sgd.Step(Ticket(), kAccumulating);
  sgd.Record(2);
  ASSERT_EQ(ExportAccumulated(sgd.ledger).keys, Ints({1}));
}

TEST(LedgerTest, ARestoredLedgerHonoursTheTicketsOfEveryKindOfLookup) {
  TableOptions options = Options(3);
  options.padding_idx = 0;
  options.initializer = {Initializer::Kind::kUniform, -1, 2};
  SgdTable original(options);
  options.name = "restored";
  SgdTable restored(options);
  Train(original.table, {4, 2}, {1, 2, 3, 4, 5, 6});

  Random random(2);
  Ticket sum = original.Record({{0}, {0, 1}}, {1, 1, 1});
  float loss_scale = 1;
  for (const Batch& batch : EveryKindOfBatch(random, 8, 30)) {
    sum = sum + original.Record(batch, random.Values(8 * 3));
    original.Step(Ticket(), Dynamic(++loss_scale));
  }
  ImportAccumulated(restored.ledger, ExportAccumulated(original.ledger),
                    [&] { Load(restored.table, Save(original.table)); });
  ASSERT_EQ(ExportAccumulated(restored.ledger).entries, ExportAccumulated(original.ledger).entries);

  original.Step(sum, Dynamic(64));
  restored.Step(sum, Dynamic(64, /*scaler=*/2));
  ASSERT_EQ(Save(restored.table).keys, Save(original.table).keys);
  ASSERT_TRUE(AllNear(Save(restored.table).values, Save(original.table).values, 1e-6));
  ASSERT_EQ(restored.ledger.bytes(), 0);
}

TEST(LedgerTest, AnImportedGradientDisplacesTheOneInItsSlot) {
  TableOptions options = Options(1);
  options.name = "restored";
  SgdTable original, restored(options);
  const Ticket saved = original.Record(1), displaced = restored.Record(2);
  original.Step(Ticket(), kAccumulating);
  ImportAccumulated(restored.ledger, ExportAccumulated(original.ledger), [] {});
  restored.CheckRefused(displaced);
  restored.Step(saved + restored.Record(3), kAccumulating);
  ASSERT_EQ(Read(restored.table, {1, 2, 3}), Floats({-0.5, 0, -0.5}));
  ASSERT_EQ(restored.ledger.bytes(), 0);
}

TEST(LedgerTest, AnImportRevivesNoTicketButThoseThatItHolds) {
  SgdTable sgd(Options(1), 4 * kEntryBytes);
  sgd.Record(1);
  sgd.Step(Ticket(), kAccumulating);
  const AccumulatedGradients saved = ExportAccumulated(sgd.ledger);
  Ticket stale;
  for (int i = 0; i < kTicketSlots; ++i) stale = sgd.Record(2);
  ImportAccumulated(sgd.ledger, saved, [] {});
  for (int i = 0; i < kTicketSlots; ++i) sgd.Record(3);
  sgd.CheckRefused(stale);
}

TEST(LedgerTest, AnAccumulatedGradientThatIsNotFiniteIsDamaged) {
  SgdTable sgd;
  sgd.Record(1);
  sgd.Step(Ticket(), kAccumulating);
  for (const auto array : {&AccumulatedGradients::shares, &AccumulatedGradients::upstream}) {
    AccumulatedGradients saved = ExportAccumulated(sgd.ledger);
    (saved.*array)[0] = NAN;
    ASSERT_ERROR(Code::kDataLoss, "damaged", ImportAccumulated(sgd.ledger, saved, [] {}));
  }
}

TEST(LedgerTest, DamagedAccumulatedGradientsOrRowsChangeNothing) {
  SgdTable sgd;
  const Ticket first = sgd.Record({{1, 2}, {0, 2}}, {2}), second = sgd.Record(3, 2);
  sgd.Step(Ticket(), kAccumulating);
  const AccumulatedGradients sound = ExportAccumulated(sgd.ledger);
  using Damage = void (*)(AccumulatedGradients&);
  const Damage damages[] = {
      [](auto& saved) { saved.entries.pop_back(); },
      [](auto& saved) { saved.loss_scales.pop_back(); },
      [](auto& saved) { saved.keys.pop_back(); },
      [](auto& saved) { saved.shares.pop_back(); },
      [](auto& saved) { saved.upstream.pop_back(); },
      [](auto& saved) { saved.entries[0] = -1; },
      [](auto& saved) { saved.entries[0] = kTicketSlots; },
      [](auto& saved) { saved.entries[0] = int64_t{1} << 32; },
      [](auto& saved) { saved.entries[3] = saved.entries[0]; },
      [](auto& saved) { saved.entries[2] = -1, saved.entries[5] = 4; },
      [](auto& saved) { saved.entries[5] = INT64_MAX; },
      [](auto& saved) { saved.entries[5] = 0; },
      [](auto& saved) { saved.loss_scales[1] = 0; },
      [](auto& saved) { saved.loss_scales[1] = NAN; },
  };
  bool rows_imported = false;
  for (const Damage& damage : damages) {
    SCOPED_TRACE(Text("damage ", &damage - damages));
    AccumulatedGradients saved = sound;
    damage(saved);
    ASSERT_ERROR(Code::kDataLoss, "damaged",
                 ImportAccumulated(sgd.ledger, saved, [&] { rows_imported = true; }));
  }
  ASSERT_FALSE(rows_imported);

  AccumulatedGradients other = sound;
  other.keys = {7, 8, 9};
  ASSERT_ERROR(Code::kDataLoss, "appears twice",
               ImportAccumulated(sgd.ledger, other, [&] { Load(sgd.table, {{5, 5}, {0, 0}}); }));
  sgd.Step(first + second, kAccumulating);
  ASSERT_EQ(Read(sgd.table, {1, 2, 3}), Floats({-1, -1, -1}));
}

TEST(LedgerTest, TrainersThatShareALedgerLoseNoUpdateWhileOtherKeysLeave) {
  // Fewer steps in all than a gradient may wait, however long one trainer is delayed.
  constexpr int kDim = 24, kTrainers = 4, kSteps = Ledger::kMaxAge / kTrainers;
  HostTable table(Options(kDim));
  Ledger ledger(table, 1 << 30);
  const Batch batch = Batch::Unpooled(KeyRange(0, 2000));
  std::vector<std::thread> trainers;
  for (int64_t t = 1; t <= kTrainers; ++t) {
    trainers.emplace_back([&, t] {
      std::vector<float> ticket(kTicketSize);
      for (int step = 0; step < kSteps; ++step) {
        Assign(table, {-t}, std::vector<float>(kDim));
        const auto looked = std::make_shared<Looked>(Look(table, batch));
        ledger.Record(looked->Gradient(), looked, 1, ticket.data());
        Remove(table, {-t});
        StepTables({{&ledger, ticket.data(), 1}}, {}, {});
      }
    });
  }
  for (std::thread& trainer : trainers) trainer.join();
  ASSERT_EQ(Save(table).values, std::vector<float>(2000 * kDim, -kTrainers * kSteps));
  ASSERT_EQ(ledger.bytes(), 0);
}

}  // namespace
}  // namespace mxrec::testing
