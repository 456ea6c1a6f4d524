#include "cc/core/training/ledger.h"

#include <cmath>
#include <numeric>
#include <thread>

#include "cc/core/testing/tables.h"
#include "cc/core/testing/test.h"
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
struct Books {
  explicit Books(TableOptions options = Options(1), int64_t max_bytes = 1 << 30)
      : table(std::move(options)), ledger(table, max_bytes) {}

  Ticket Park(Batch batch, std::vector<float> upstream, int64_t bytes = kEntryBytes) {
    const auto looked = std::make_shared<Looked>(Look(table, std::move(batch)));
    looked->upstream = std::move(upstream);
    newest = looked;
    Ticket ticket{std::vector<float>(kTicketSize, 3)};
    ledger.Record(looked->Gradient(), looked, bytes, ticket.floats.data());
    return ticket;
  }
  Ticket Park(int64_t key, float gradient = 1, int64_t bytes = kEntryBytes) {
    return Park(Batch::Unpooled({key}), {gradient}, bytes);
  }

  StepOutcome Redeem(const Ticket& ticket, const StepContext& context = {}, float rate = 1) {
    return StepTables({{&ledger, ticket.floats.data(), rate}}, context, {})[0];
  }

  void CheckRefused(const Ticket& ticket) {
    const Saved before = Save(table);
    const int64_t bytes = ledger.bytes();
    CHECK_FAILS(Code::kFailedPrecondition, "does not hold", Redeem(ticket));
    CHECK(Save(table) == before);
    CHECK_EQ(ledger.bytes(), bytes);
  }

  HostTable table;
  Ledger ledger;
  std::weak_ptr<const void> newest;  // the arrays of the last gradient offered
};

TEST(AGradientIsHeldUntilItsTicketIsRedeemed) {
  Books books;
  const Ticket ticket = books.Park(1, 3);
  CHECK_EQ(books.table.stats().keys, 0);
  CHECK_EQ(books.ledger.bytes(), kEntryBytes);
  CHECK(!books.newest.expired());
  CHECK_EQ(books.Redeem(ticket, {}, /*rate=*/0.5), StepOutcome::kApplied);
  CHECK_EQ(Read(books.table, {1}), {-1.5});
  CHECK_EQ(books.ledger.bytes(), 0);
  CHECK(books.newest.expired());
}

TEST(ASumOfTicketsIsOneStepOverTheGradientsThatItNames) {
  Books books;
  const Ticket a = books.Park(1, 1), b = books.Park(1, 10), c = books.Park(2),
               other = books.Park(3);
  books.Redeem(2 * a + b + -0.5 * c + a);
  CHECK_EQ(Read(books.table, {1, 2, 3}), {-13, 0.5, 0});
  CHECK_EQ(books.table.stats().counters.step, 1);
  books.Redeem(other);
  CHECK_EQ(Read(books.table, {1, 2, 3}), {-13, 0.5, -1});
}

TEST(ATicketSurvivesRepeatedScalingOfAnySize) {
  Books books;
  Random random(1);
  for (int key = 0; key < 500; ++key) {
    float weight = std::ldexp(1, random.Below(120) - 60);
    Ticket ticket = weight * books.Park(key, 1 / weight);
    weight = 1;
    for (const float value : random.Values(6)) {
      const float factor = value + (value < 0 ? -0.5 : 0.5);
      ticket = factor * ticket;
      weight *= factor;
    }
    books.Redeem(ticket);
    CHECK_NEAR(1e-6, Read(books.table, {key}), {-weight});
  }
}

TEST(ANegativeWeightIsReadAsReleaseTwoAccumulatedIt) {
  Books books;
  Ticket a = 3 * books.Park(1);
  std::rotate(a.floats.begin(), a.floats.begin() + 2, a.floats.begin() + 4);
  books.Redeem(a + 2 * books.Park(2));
  CHECK_EQ(Read(books.table, {1, 2}), {3, -2});
}

Ticket WithNorm(const Books& books, const Ticket& ticket) {
  Ticket copy;
  CopyWithNorm(books.ledger, ticket.floats.data(), copy.floats.data(), {});
  return copy;
}

double NormOf(const Ticket& ticket) {
  const Numbers x = ticket.floats;
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

TEST(ATicketWithANormHasThatOfItsGradientSummedByKey) {
  for (const float size : {1e-5f, 1.0f, 1e15f}) {
    const Case name("size ", size);
    TableOptions options = Options(1);
    options.padding_idx = 0;
    Books books(options);
    const Ticket sum = books.Park(Batch::Unpooled({1, 2, 0, 1}), {size, size, 9 * size, size}) +
                       -2 * books.Park(Batch::Unpooled({2, 1}), {-1.5f * size, -0.5f * size});
    const Ticket sized = WithNorm(books, WithNorm(books, sum));
    CHECK_NEAR(1e-6, {NormOf(sized) / size}, {5});
    CHECK_EQ(books.table.stats().keys, 0);
    books.Redeem(0.2f / size * sized);
    CHECK_NEAR(1e-6, Read(books.table, {1, 2}), {-0.6, -0.8});
    CHECK_EQ(WithNorm(books, sum).floats, sum.floats);
  }
}

TEST(ATicketWhoseValuesWereClippedIsRefused) {
  Books books;
  const Ticket sized = WithNorm(books, books.Park(1, 1000));
  for (const float limit : {999.0f, 1.0f, 1e-3f}) {
    const Ticket clipped = Zip(sized, sized, [&](float x, float) { return std::min(x, limit); });
    CHECK_FAILS(Code::kFailedPrecondition, "Set clipvalue", books.Redeem(clipped));
  }
  books.Redeem(sized);
  CHECK_EQ(Read(books.table, {1}), {-1000});
}

TEST(GradientsAreSummedInTheOrderOfParkingWhereverTheSlotsWrap) {
  Books books;
  for (int i = 0; i < kTicketSlots - 2; ++i) books.Park(0);
  // Only in this order does the 1 outlive the rounding.
  const Ticket a = books.Park(1, 1e10), b = books.Park(1, -1e10), c = books.Park(1, 1);
  books.Redeem(c + b + a);
  CHECK_EQ(Read(books.table, {1}), {-1});
}

TEST(ZerosAreNoStep) {
  Books books;
  const Ticket ticket = books.Park(1);
  CHECK_EQ(books.Redeem(0 * ticket), StepOutcome::kNothingToApply);
  CHECK_EQ(books.table.stats().counters.step, 0);
  CHECK_EQ(books.Redeem(ticket), StepOutcome::kApplied);
}

TEST(AUsedTicketIsRefusedAndSpoilsNoOther) {
  Books books;
  const Ticket used = books.Park(1), fresh = books.Park(2);
  books.Redeem(used);
  books.CheckRefused(used);
  books.CheckRefused(used + fresh);
  books.Redeem(fresh);
  CHECK_EQ(Read(books.table, {1, 2}), {-1, -1});
}

TEST(AStaleTicketNeverNamesALaterGradientInItsSlot) {
  Books books(Options(1), 4 * kEntryBytes);
  const Ticket stale = books.Park(1);
  for (int lap = 0; lap < 8; ++lap) {
    Ticket latest;
    for (int i = 0; i < kTicketSlots; ++i) latest = books.Park(2);
    CHECK(stale.floats[0] != 0 && latest.floats[0] != 0);
    books.CheckRefused(stale);
    books.CheckRefused(stale + latest);
    CHECK_EQ(books.Redeem(latest), StepOutcome::kApplied);
  }
}

TEST(AnotherTablesTicketIsRefused) {
  TableOptions options = Options(1);
  options.name = "users";
  Books items, users(options);
  const Ticket of_items = items.Park(1), of_users = users.Park(1);
  items.CheckRefused(of_users);
  users.CheckRefused(of_items);
}

TEST(TheTicketOfAnotherTableWithTheSameNameIsRefused) {
  Books books, namesake;
  books.Park(1);
  books.CheckRefused(namesake.Park(2));
}

TEST(ATicketThatWasClippedOrShiftedIsRefused) {
  Books books;
  const Ticket ticket = books.Park(1);
  books.CheckRefused(
      Zip(ticket, ticket, [](float x, float) { return std::clamp(x, -1e-9f, 1e-9f); }));
  const Ticket shifted = Zip(ticket, ticket, [](float x, float) { return x + 1e-7f; });
  CHECK_FAILS(Code::kFailedPrecondition, "changed value by value", books.Redeem(shifted));
}

TEST(AGradientExpiresOnceTheTableHasTakenEnoughStepsWithoutIt) {
  Books books;
  const Ticket in_time = books.Park(1), late = books.Park(2);
  for (int step = 1; step < Ledger::kMaxAge; ++step) books.Redeem(books.Park(3));
  CHECK_EQ(books.Redeem(in_time), StepOutcome::kApplied);
  CHECK_EQ(books.ledger.bytes(), 0);
  books.CheckRefused(late);
}

TEST(TheOldestGradientMakesWayWhenEverySlotIsTaken) {
  Books books;
  const Ticket oldest = books.Park(1), second = books.Park(2);
  for (int i = 2; i <= kTicketSlots; ++i) books.Park(3);
  CHECK_EQ(books.ledger.bytes(), kTicketSlots * kEntryBytes);
  books.CheckRefused(oldest);
  books.Redeem(second);
  CHECK_EQ(Save(books.table).keys, {2});
}

TEST(TheOldestGradientsMakeWayToKeepWithinTheBytes) {
  Books books(Options(1), 2 * kEntryBytes);
  const Ticket a = books.Park(1);
  const std::weak_ptr<const void> arrays_of_a = books.newest;
  const Ticket b = books.Park(2), c = books.Park(3);
  CHECK_EQ(books.ledger.bytes(), 2 * kEntryBytes);
  CHECK(arrays_of_a.expired());
  books.CheckRefused(a);
  books.Redeem(b + c);
  CHECK_EQ(Save(books.table).keys, {2, 3});
}

TEST(TheNewestGradientStaysHoweverLargeItIs) {
  Books books(Options(1), kEntryBytes);
  const Ticket small = books.Park(1), huge = books.Park(2, 1, 50 * kEntryBytes);
  books.CheckRefused(small);
  CHECK_EQ(books.Redeem(huge), StepOutcome::kApplied);
}

TEST(ANonFiniteGradientOrTicketSkipsTheWholeStep) {
  Books books;
  const Ticket good = books.Park(1);
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const Ticket ticket = books.Park(2, bad);
    CHECK(std::isnan(ticket.floats[0]) && books.newest.expired());
    CHECK_EQ(books.Redeem(good + ticket), StepOutcome::kNotFinite);
    CHECK_EQ(books.Redeem(bad * good), StepOutcome::kNotFinite);
  }
  CHECK_EQ(books.ledger.skipped_steps(), 6);
  CHECK(Save(books.table) == Saved());
}

TEST(AStepThatTheTableRefusesKeepsItsGradients) {
  TableOptions options = Options(1);
  options.capacity = 1;
  Books books(options);
  Assign(books.table, {9}, {0});
  const Ticket ticket = books.Park(1);
  CHECK_FAILS(Code::kResourceExhausted, "2 rows", books.Redeem(ticket));
  Remove(books.table, {9});
  books.Redeem(ticket);
  CHECK_EQ(Read(books.table, {1}), {-1});
}

TEST(GradientsAreDividedByTheLossScaleAndTheAccumulatedSteps) {
  Books books;
  const StepContext context = {/*loss_scale=*/1024, /*accumulation_steps=*/2};
  const Ticket first = books.Park(1, 1024);
  CHECK_EQ(books.Redeem(Ticket(), context), StepOutcome::kNothingToApply);
  books.Redeem(first + books.Park(1, 2048), context);
  CHECK_EQ(Read(books.table, {1}), {-1.5});
}

StepContext Dynamic(float loss_scale, int64_t scaler = 1) { return {loss_scale, 3, scaler}; }

TEST(UnderADynamicScaleEachGradientIsDividedByThatOfItsOwnStep) {
  Books books;
  const Ticket first = books.Park(1, 3 * 8);
  books.Redeem(Ticket(), Dynamic(8));
  const Ticket second = books.Park(2, 3 * 4);
  books.Redeem(Ticket(), Dynamic(4));
  books.Redeem(first + second + books.Park(3, 3 * 2), Dynamic(2));
  CHECK_NEAR(1e-6, Read(books.table, {1, 2, 3}), {-1, -1, -1});
}

TEST(AGradientClaimedByAnotherDynamicScalerIsAnError) {
  Books books;
  const Ticket ticket = books.Park(1);
  books.Redeem(Ticket(), Dynamic(8, 1));
  CHECK_FAILS(Code::kFailedPrecondition, "two accumulating optimizers",
              books.Redeem(ticket, Dynamic(8, 2)));
}

TEST(OnlyGradientsThatAnAccumulatingStepHasPassedAreExported) {
  Books books;
  books.Park(1);
  books.Redeem(Ticket());
  CHECK(ExportAccumulated(books.ledger).entries.empty());
  books.Redeem(Ticket(), kAccumulating);
  books.Park(2);
  CHECK_EQ(ExportAccumulated(books.ledger).keys, {1});
}

TEST(ARestoredLedgerHonoursTheTicketsOfEveryKindOfLookup) {
  TableOptions options = Options(3);
  options.padding_idx = 0;
  options.initializer = {Initializer::Kind::kUniform, -1, 2};
  Books original(options);
  options.name = "restored";
  Books restored(options);
  Train(original.table, {4, 2}, {1, 2, 3, 4, 5, 6});

  Random random(2);
  Ticket sum = original.Park({{0}, {0, 1}}, {1, 1, 1});
  float loss_scale = 1;
  for (const Batch& batch : EveryKindOfBatch(random, 8, 30)) {
    sum = sum + original.Park(batch, random.Values(8 * 3));
    original.Redeem(Ticket(), Dynamic(++loss_scale));
  }
  ImportAccumulated(restored.ledger, ExportAccumulated(original.ledger),
                    [&] { Load(restored.table, Save(original.table)); });
  CHECK_EQ(ExportAccumulated(restored.ledger).entries, ExportAccumulated(original.ledger).entries);

  original.Redeem(sum, Dynamic(64));
  restored.Redeem(sum, Dynamic(64, /*scaler=*/2));
  CHECK_EQ(Save(restored.table).keys, Save(original.table).keys);
  CHECK_NEAR(1e-6, Save(restored.table).values, Save(original.table).values);
  CHECK_EQ(restored.ledger.bytes(), 0);
}

TEST(AnImportedGradientDisplacesTheOneInItsSlot) {
  TableOptions options = Options(1);
  options.name = "restored";
  Books original, restored(options);
  const Ticket held = original.Park(1), displaced = restored.Park(2);
  original.Redeem(Ticket(), kAccumulating);
  ImportAccumulated(restored.ledger, ExportAccumulated(original.ledger), [] {});
  restored.CheckRefused(displaced);
  restored.Redeem(held + restored.Park(3), kAccumulating);
  CHECK_EQ(Read(restored.table, {1, 2, 3}), {-0.5, 0, -0.5});
  CHECK_EQ(restored.ledger.bytes(), 0);
}

TEST(AnImportRevivesNoTicketButThoseThatItHolds) {
  Books books(Options(1), 4 * kEntryBytes);
  books.Park(1);
  books.Redeem(Ticket(), kAccumulating);
  const AccumulatedGradients held = ExportAccumulated(books.ledger);
  Ticket stale;
  for (int i = 0; i < kTicketSlots; ++i) stale = books.Park(2);
  ImportAccumulated(books.ledger, held, [] {});
  for (int i = 0; i < kTicketSlots; ++i) books.Park(3);
  books.CheckRefused(stale);
}

TEST(AHeldGradientThatIsNotFiniteIsDamaged) {
  Books books;
  books.Park(1);
  books.Redeem(Ticket(), kAccumulating);
  for (const auto array : {&AccumulatedGradients::shares, &AccumulatedGradients::upstream}) {
    AccumulatedGradients held = ExportAccumulated(books.ledger);
    (held.*array)[0] = NAN;
    CHECK_FAILS(Code::kDataLoss, "damaged", ImportAccumulated(books.ledger, held, [] {}));
  }
}

TEST(DamagedHeldGradientsOrRowsChangeNothing) {
  Books books;
  const Ticket first = books.Park({{1, 2}, {0, 2}}, {2}), second = books.Park(3, 2);
  books.Redeem(Ticket(), kAccumulating);
  const AccumulatedGradients sound = ExportAccumulated(books.ledger);
  using Damage = void (*)(AccumulatedGradients&);
  const Damage damages[] = {
      [](auto& held) { held.entries.pop_back(); },
      [](auto& held) { held.loss_scales.pop_back(); },
      [](auto& held) { held.keys.pop_back(); },
      [](auto& held) { held.shares.pop_back(); },
      [](auto& held) { held.upstream.pop_back(); },
      [](auto& held) { held.entries[0] = -1; },
      [](auto& held) { held.entries[0] = kTicketSlots; },
      [](auto& held) { held.entries[0] = int64_t{1} << 32; },
      [](auto& held) { held.entries[3] = held.entries[0]; },
      [](auto& held) { held.entries[2] = -1, held.entries[5] = 4; },
      [](auto& held) { held.entries[5] = INT64_MAX; },
      [](auto& held) { held.entries[5] = 0; },
      [](auto& held) { held.loss_scales[1] = 0; },
      [](auto& held) { held.loss_scales[1] = NAN; },
  };
  bool rows_imported = false;
  for (const Damage& damage : damages) {
    const Case name("damage ", &damage - damages);
    AccumulatedGradients held = sound;
    damage(held);
    CHECK_FAILS(Code::kDataLoss, "damaged",
                ImportAccumulated(books.ledger, held, [&] { rows_imported = true; }));
  }
  CHECK(!rows_imported);

  AccumulatedGradients other = sound;
  other.keys = {7, 8, 9};
  CHECK_FAILS(Code::kDataLoss, "appears twice",
              ImportAccumulated(books.ledger, other, [&] { Load(books.table, {{5, 5}, {0, 0}}); }));
  books.Redeem(first + second, kAccumulating);
  CHECK_EQ(Read(books.table, {1, 2, 3}), {-1, -1, -1});
}

TEST(TrainersThatShareALedgerLoseNoUpdateWhileOtherKeysLeave) {
  // Fewer steps in all than a gradient may wait, however long one trainer is held up.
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
  CHECK_EQ(Save(table).values, std::vector<float>(2000 * kDim, -kTrainers * kSteps));
  CHECK_EQ(ledger.bytes(), 0);
}

}  // namespace
}  // namespace mxrec::testing
