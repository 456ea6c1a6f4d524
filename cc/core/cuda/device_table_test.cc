// A DeviceTable must do what a HostTable does, whose own tests hold it to scalar twins.
#include "cc/core/cuda/device_table.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <set>
#include <thread>

#include "cc/core/testing/bag_twins.h"
#include "cc/core/testing/on_device.h"
#include "cc/core/testing/tables.h"
#include "cc/core/testing/test.h"
#include "cc/core/training/ledger.h"

namespace mxrec::testing {
namespace {

using gpu::DeviceTable;
using Kind = Initializer::Kind;

// One pack and many, in teams that are full, partly idle, and narrower than the row.
constexpr int kDims[] = {1, 3, 4, 20, 33, 64, 132, 264};
constexpr double kTolerance = 2e-5;

// A lookup whose arrays are on the device, as the strided part of a wider output.
struct LookedOnDevice {
  LookedOnDevice(const Table& table, Batch batch, LookupRequest request = {}, int margin = 0)
      : looked(Looked::Before(std::move(batch), table.dim())),
        dim(table.dim()),
        stride(dim + margin),
        gathered(looked.batch.size() * dim, NAN) {
    std::vector<float> wide(looked.batch.bags() * stride, 7);
    request.keys = gradient.keys = arrays.In(looked.batch.ids);
    request.reduction = {looked.batch.View(), looked.batch.mode, arrays.In(looked.batch.weights)};
    request.on_device = gradient.on_device = true;
    const PoolOutputs<float> outputs{arrays.Out(wide), arrays.Out(looked.rows),
                                     arrays.Out(looked.winners), arrays.Out(gathered), stride};
    gradient.index_version = table.Lookup(request, outputs, {});
    gradient.gradient = {request.reduction, outputs.rows, outputs.winners, nullptr, 1, stride};
    arrays.Finish();
    for (size_t i = 0; i < wide.size(); ++i) {
      const int64_t column = i % stride;
      column < dim ? void(looked.out[i / stride * dim + column] = wide[i]) : CHECK_EQ(wide[i], 7);
    }
  }

  KeyGradient Gradient(const std::vector<float>& upstream) {
    std::vector<float> wide(looked.batch.bags() * stride, NAN);
    for (size_t i = 0; i < upstream.size(); ++i) wide[i / dim * stride + i % dim] = upstream[i];
    gradient.gradient.upstream = arrays.In(wide);
    return gradient;
  }

  Looked looked;
  const int dim, stride;
  std::vector<float> gathered;
  OnDevice arrays;
  KeyGradient gradient;
};

std::vector<int64_t> CountsOf(const Table& table) {
  const TableStats s = table.stats();
  return {s.keys, s.counters.step, s.counters.inserted, s.counters.clock.now, s.delta_base};
}

std::vector<int64_t> KeysOf(const Contents& contents) {
  std::vector<int64_t> keys;
  for (const auto& [key, row] : contents.rows) keys.push_back(key);
  return keys;
}

void CheckAlike(const Table& actual, const Table& expected, double tolerance = 0) {
  const Contents ours = ContentsOf(actual), theirs = ContentsOf(expected);
  CHECK_EQ(KeysOf(ours), KeysOf(theirs));
  CHECK_NEAR(tolerance, Flatten(ours.rows), Flatten(theirs.rows));
}

struct Pair {
  explicit Pair(const TableOptions& options) : host(options), device(options, TheDevice()) {}

  template <class Call>
  void Both(const Call& call) {
    call(host);
    call(device);
  }
  void Check(double tolerance = kTolerance) const {
    CheckAlike(device, host, tolerance);
    CHECK_EQ(CountsOf(device), CountsOf(host));
  }

  // Looks each batch up, and takes one step with all. Some of the device's arrays are on the host.
  void Step(const std::vector<Batch>& batches, Random& random, LookupRequest request = {},
            float scale = 1) {
    std::deque<Looked> looked;
    std::deque<LookedOnDevice> placed;
    std::vector<KeyGradient> of_host, of_device;
    for (const Batch& batch : batches) {
      Looked& expected = looked.emplace_back(Look(host, batch, request));
      expected.upstream = random.Values(expected.out.size());
      of_host.push_back(expected.Gradient());
      const Looked* actual;
      if (random.OneIn(3)) {
        actual = &looked.emplace_back(Look(device, batch, request));
        looked.back().upstream = expected.upstream;
        of_device.push_back(actual->Gradient());
      } else {
        actual = &placed.emplace_back(device, batch, request, 2 * random.Below(3)).looked;
        of_device.push_back(placed.back().Gradient(expected.upstream));
      }
      CHECK_NEAR(10 * kTolerance, actual->out, expected.out);
      CHECK_EQ(actual->winners, expected.winners);
      of_host.back().gradient.scale = of_device.back().gradient.scale = 0.25;
    }
    CHECK_NEAR(1e-4, {device.SquaredNorm(of_device, {})}, {host.SquaredNorm(of_host, {})});
    Table::ApplyAll({{&host, &of_host, 0.1, true, nullptr, scale},
                     {&device, &of_device, 0.1, true, nullptr, scale}},
                    {});
  }

  HostTable host;
  DeviceTable device;
};

TableOptions Uniform(int dim, const OptimizerTwin& optimizer = {"sgd"}) {
  TableOptions options = Options(dim, optimizer);
  options.initializer = {Kind::kUniform, -1, 2};
  options.seed = 11;
  return options;
}

const OptimizerTwin kAdagrad{"adagrad", {{"initial_accumulator_value", 0.1}, {"epsilon", 1e-7}}};

// Any key may have a row: these are spread over the whole range, and 0 and -1 stay as they are.
std::vector<Batch> Batches(Random& random, int64_t bags, int64_t keys) {
  std::vector<Batch> batches = EveryKindOfBatch(random, bags, keys);
  for (Batch& batch : batches) {
    for (int64_t& id : batch.ids) {
      id = id == 1 ? -1 : id == 2 ? INT64_MIN : id == 3 ? INT64_MAX : Mix64(id);
    }
  }
  return batches;
}

TEST(EveryRuleStepsAsOnTheHostAtEveryWidth) {
  Random random(1);
  for (const OptimizerTwin& optimizer : EveryOptimizer()) {
    for (const int dim : kDims) {
      const Case name(optimizer.name, ", dim ", dim);
      TableOptions options = Uniform(dim, optimizer);
      options.padding_idx = 0;
      Pair pair(options);
      const std::vector<Batch> batches = Batches(random, 12, 150);
      for (int step = 0; step < 3; ++step) {
        pair.Step({batches[random.Below(batches.size())], batches[random.Below(batches.size())]},
                  random);
        pair.Check(1e-4);
        // Or else rounding would pick another winner of a maximum, now and then.
        Load(pair.device, Save(pair.host));
      }
    }
  }
}

TEST(RegularizersClippingAndConstraintsActAsOnTheHost) {
  Random random(2);
  const OptimizerTwin rowwise{"rowwise_adagrad", kAdagrad.settings, /*weight_decay=*/0.3};
  for (const int dim : kDims) {
    for (int kind = 0; kind < 8; ++kind) {
      const Case name("dim ", dim, ", kind ", kind);
      TableOptions options = Uniform(dim, kind % 2 ? rowwise : kAdagrad);
      if (kind & 2) options.transform = {0.05, 0.2, kind & 4 ? 0.1f : 0};
      options.constraint = {kind == 1 || kind == 6, kind >= 4, 0.5, 1.5, 0.75, 1e-7};
      Pair pair(options);
      pair.Step({Batches(random, 20, 60)[0]}, random, {}, /*scale=*/kind == 3 ? 0.5 : 1);
      pair.Check();
    }
  }
}

TEST(KeysWithoutARowReadTheBitsThatTheyDoOnTheHost) {
  for (const Kind kind : {Kind::kConstant, Kind::kUniform, Kind::kNormal, Kind::kTruncatedNormal}) {
    for (const int dim : {5, 64}) {
      const Case name("kind ", kind, ", dim ", dim);
      TableOptions options = Uniform(dim);
      options.initializer.kind = kind;
      Pair pair(options);
      // Enough values to reach both tails of a normal many times.
      const std::vector<int64_t> keys = KeyRange(-500, 3000);
      CHECK_SAME_BITS(Read(pair.device, keys), Read(pair.host, keys));
      pair.Both([&](Table& table) { Train(table, keys, std::vector<float>(keys.size() * dim)); });
      CHECK(Save(pair.device) == Save(pair.host));
    }
  }
}

TEST(PaddingAndDefaultsAreReadAndCountedAsOnTheHost) {
  Random random(3);
  for (int kind = 0; kind < 16; ++kind) {
    const Case name("kind ", kind);
    TableOptions options = Uniform(kind % 3 ? 8 : 3);
    if (kind & 1) options.padding_idx = -1;
    if (kind & 2) options.padding_keys = {INT64_MAX, static_cast<int64_t>(Mix64(5)), INT64_MIN};
    options.masks_zero = kind & 4;
    const std::vector<float> default_row = random.Values(options.dim);
    LookupRequest request;
    if (kind & 8) request.default_row = default_row.data();
    Pair pair(options);
    pair.Both([&](Table& table) { Assign(table, {INT64_MAX}, default_row); });
    for (const Batch& batch : Batches(random, 6, 400)) {
      request.pooled = random.OneIn(2);
      pair.Step({request.pooled ? batch : Batch::Unpooled(batch.ids)}, random, request);
    }
    pair.Check();
    CHECK_EQ(pair.device.stats().looked_up, pair.host.stats().looked_up);
    CHECK_EQ(pair.device.stats().missed, pair.host.stats().missed);
  }
}

TEST(BagsOfOneWidthAndTheValuesThatWereReadAreTheHosts) {
  Random random(4);
  TableOptions options = Uniform(8);
  options.padding_idx = 2;
  Pair pair(options);
  pair.Both([&](Table& table) { Train(table, KeyRange(0, 5), std::vector<float>(40, 1)); });
  const std::vector<int64_t> keys{4, 2, 9, 0, 2, 2, 7};
  for (const int width : {1, 7}) {
    for (const Mode mode : {Mode::kSum, Mode::kMean, Mode::kMax}) {
      const int stride = 11;
      std::vector<std::vector<float>> results;
      pair.Both([&](Table& table) {
        std::vector<float> out(keys.size() / width * stride, 5), gathered(keys.size() * 8, NAN);
        table.Lookup({keys.data(), {Bags::OfWidth(keys.size() / width, width), mode}},
                     {out.data(), nullptr, nullptr, gathered.data(), stride}, {});
        results.insert(results.end(), {out, gathered});
      });
      CHECK_SAME_BITS(results[2], results[0]);
      CHECK_SAME_BITS(results[3], results[1]);
    }
  }
}

TEST(AHotNewKeyAndManyColdOnesGetRowsInTheOrderFirstSeen) {
  Random random(5);
  std::vector<int64_t> keys(100000);
  for (int64_t& key : keys) key = random.OneIn(2) ? 7 : random.Bits() % 40000;
  // Small integers add up exactly in any order.
  std::vector<float> upstream(keys.size() * 4);
  for (float& value : upstream) value = random.Below(8);
  Pair pair(Options(4));
  pair.Both([&](Table& table) { Train(table, keys, upstream); });
  CHECK(Save(pair.device) == Save(pair.host));
}

// Merges the table's delta into the copy, in small pieces. Returns the keys of its rows.
std::set<int64_t> CatchUp(Table& table, Table& copy, int64_t max_bytes) {
  const TableStats stats = table.stats();
  std::set<int64_t> written;
  ExportRange range{/*delta=*/true, 0, max_bytes, stats.version};
  do {
    const Saved piece = Save(table, {}, range);
    copy.Merge(piece.Piece(/*delta=*/true), {});
    written.insert(piece.keys.begin(), piece.keys.end());
    range.start = piece.next;
  } while (range.start != 0);
  table.MarkSaved(stats.delta_base + 1, stats.version);
  return written;
}

// At this width a slab holds 128 rows, so that the table gains and loses slabs.
TEST(ARandomLifeAndItsDeltasAreTheHosts) {
  for (const int dim : {2, 4100}) {
    Random random(dim);
    TableOptions options =
        Uniform(dim, dim == 2 ? OptimizerTwin{"rowwise_adagrad", kAdagrad.settings} : kAdagrad);
    options.padding_idx = 3;
    Pair pair(options), copies(options);
    pair.Both([](Table& table) { table.MarkSaved(1, table.stats().version); });
    const int64_t range = dim == 2 ? 3000 : 300;
    for (int call = 0; call < (dim == 2 ? 300 : 30); ++call) {
      const Case name("dim ", dim, ", call ", call);
      const int64_t choice = random.Below(8);
      std::vector<int64_t> keys(random.Below(choice == 7 ? 5 * range : range / 3));
      for (int64_t& key : keys) key = random.Below(range) - 10;
      const std::vector<float> values = random.Values(choice < 5 ? keys.size() * dim : 0);
      pair.Both([&](Table& table) {
        choice < 4   ? Train(table, keys, values, 0.5)
        : choice < 5 ? Assign(table, keys, values)
                     : Remove(table, keys);
      });
      const std::vector<int64_t> all = KeyRange(-10, range);
      const Buffer<bool> ours = Uninitialized<bool>(range), theirs = Uninitialized<bool>(range);
      pair.device.Contains(all.data(), range, ours.get(), {});
      pair.host.Contains(all.data(), range, theirs.get(), {});
      CHECK(std::equal(ours.get(), ours.get() + range, theirs.get()));
      if (!random.OneIn(4)) continue;
      pair.Check();
      // Each side's deltas go to a table of the other kind.
      const int64_t bytes = random.OneIn(2) ? INT64_MAX : 400 * dim;
      CHECK(CatchUp(pair.device, copies.host, bytes) == CatchUp(pair.host, copies.device, bytes));
      CheckAlike(copies.host, pair.device);
      CheckAlike(copies.device, pair.host);
    }
  }
}

TEST(AGradientOutlivesTheRowNumbersOfItsLookup) {
  Pair pair(Uniform(4, kAdagrad));
  pair.Both([](Table& table) {
    Train(table, KeyRange(0, 10), std::vector<float>(40, 1));
    const Looked early = Look(table, Batch::Unpooled({9, 1, 20, 21, 8}));
    Train(table, {20}, {1, 2, 3, 4});
    Apply(table, {early.Gradient()});
    Remove(table, {0, 1, 2});
    Apply(table, {early.Gradient()});
  });
  pair.Check(0);
}

TEST(ARowThatWouldOverflowStaysWholeAndTheOthersStep) {
  for (const OptimizerTwin& optimizer :
       {kAdagrad, OptimizerTwin{"rowwise_adagrad", kAdagrad.settings}}) {
    for (const int dim : kDims) {
      const Case name(optimizer.name, ", dim ", dim);
      Pair pair(Uniform(dim, optimizer));
      pair.Both([&](Table& table) {
        Looked looked = Look(table, Batch::Unpooled({1, 2, 3}));
        looked.upstream[2 * dim - 1] = 1e30;
        CHECK_EQ(Apply(table, {looked.Gradient()}), StepOutcome::kOverflowed);
        // What was not finite before may stay so.
        Assign(table, {1}, std::vector<float>(dim, INFINITY));
        CHECK_EQ(Apply(table, {Look(table, Batch::Unpooled({1})).Gradient()}),
                 StepOutcome::kApplied);
      });
      pair.Check();
    }
  }
}

TEST(OnlyWhatReachesARowNeedsToBeFinite) {
  for (const int dim : {3, 8}) {
    TableOptions options = Options(dim);
    options.padding_idx = 0;
    const DeviceTable table(options, TheDevice());
    const auto is_finite = [&](int bad_bag, int bad_weight) {
      Batch batch{{0, 0, 5, 0, 6}, {0, 1, 1, 3, 5}, Mode::kSum, {1, 1, 1, 1, 1}};
      if (bad_weight >= 0) batch.weights[bad_weight] = INFINITY;
      std::vector<float> upstream(4 * dim, 1);
      if (bad_bag >= 0) upstream[(bad_bag + 1) * dim - 1] = NAN;
      return table.IsFinite(LookedOnDevice(table, batch, {}, 4).Gradient(upstream));
    };
    for (const int bag : {-1, 0, 1, 2, 3}) CHECK_EQ(is_finite(bag, -1), bag < 2);
    for (const int id : {0, 1, 2, 3, 4}) CHECK_EQ(is_finite(-1, id), id != 2 && id != 4);
  }
}

TEST(TheLedgerSavesAndScalesGradientsThatAreOnTheDevice) {
  Random random(6);
  for (const Batch& batch : Batches(random, 9, 30)) {
    const Case name(batch.Describe());
    Pair pair(Uniform(4));
    Looked expected = Look(pair.host, batch);
    expected.upstream = random.Values(expected.out.size());
    for (float& value : expected.upstream) value *= 0x1p100f;
    LookedOnDevice actual(pair.device, batch, {}, 4);
    Ledger ledgers[] = {{pair.host, 1 << 20}, {pair.device, 1 << 20}};
    std::vector<float> tickets(3 * Ledger::kTicketSize);
    float* const zeros = &tickets[2 * Ledger::kTicketSize];
    ledgers[0].Park(expected.Gradient(), nullptr, 1, &tickets[0]);
    ledgers[1].Park(actual.Gradient(expected.upstream), nullptr, 1, &tickets[Ledger::kTicketSize]);
    const StepContext context{0x1p100f, 2};
    Ledger::RedeemAll({{&ledgers[0], zeros, 1}, {&ledgers[1], zeros, 1}}, context, {});
    const HeldGradients theirs = ledgers[0].ExportHeld(), ours = ledgers[1].ExportHeld();
    CHECK_EQ(ours.keys, theirs.keys);
    CHECK_EQ(ours.shares, theirs.shares);
    CHECK_EQ(ours.upstream, theirs.upstream);
    Ledger::RedeemAll(
        {{&ledgers[0], &tickets[0], 1}, {&ledgers[1], &tickets[Ledger::kTicketSize], 1}}, context,
        {});
    CHECK(pair.device.stats().keys > 0);
    pair.Check();
  }
}

TEST(SendCountLimitsTheDistinctKeysThatAreRead) {
  TableOptions options = Options(1);
  options.padding_idx = 0;
  const DeviceTable table(options, TheDevice());
  LookupRequest request;
  request.send_count = 3;
  CHECK_EQ(Look(table, Batch::Unpooled({5, 0, 6, 5, 7, 7}), request).out.size(), 6);
  CHECK_FAILS(Code::kInvalidArgument, "sends 4 distinct keys",
              Look(table, Batch::Unpooled({5, 0, 6, 5, 7, 8}), request));
}

TEST(AFullTableRefusesTheWholeCallAndStopsEveryOtherTable) {
  TableOptions options = Uniform(4, kAdagrad);
  HostTable other(options);
  options.capacity = 40;
  options.capacity_argument = "device_vocabulary_size";
  DeviceTable table(options, TheDevice());
  Train(table, KeyRange(0, 39), std::vector<float>(39 * 4, 1));
  const Saved before = Save(table);
  const Looked looked = Look(table, Batch::Unpooled({1, 50, 51, 50}));
  KeyGradient anew = looked.Gradient();
  anew.index_version = 0;
  const std::vector<KeyGradient> gradients{anew};
  const std::string words = "is full: device_vocabulary_size=40, and this call needs 41";
  CHECK_FAILS(Code::kResourceExhausted, words,
              Table::ApplyAll({{&table, &gradients, 1}, {&other, &gradients, 1}}, {}));
  CHECK_FAILS(Code::kResourceExhausted, words, Assign(table, {1, 50, 51}, std::vector<float>(12)));
  CHECK(Save(table) == before);
  CHECK_EQ(other.stats().keys, 0);
  Train(table, {50, 50}, std::vector<float>(8));
  CHECK_EQ(table.stats().keys, 40);
}

// Lays a host table's changes since its last save over another table.
void Overlay(Table& table, const Table& source, int64_t checkpoint = 2) {
  TableOptions options = table.options();
  options.capacity = kMaxRows;
  HostTable staged(options);
  const Saved delta = Save(source, {}, {/*delta=*/true});
  SavedPiece piece = delta.Piece(/*delta=*/true);
  staged.Merge(piece, {});
  Table::OverlayAll({{&table, &staged, delta.removed, table.stats().version, checkpoint}}, {});
}

TEST(DeltasAreLaidOverATableAtItsBound) {
  TableOptions options = Uniform(4, kAdagrad);
  options.capacity = 100;
  Pair pair(options);
  pair.Both([](Table& table) {
    Train(table, KeyRange(0, 100), std::vector<float>(400, 1));
    table.MarkSaved(1, table.stats().version);
  });
  Remove(pair.host, KeyRange(10, 30));
  Train(pair.host, {10, 200, 201, 5, 99}, std::vector<float>(20, 2));
  Overlay(pair.device, pair.host);
  pair.host.MarkSaved(2, pair.host.stats().version);
  pair.Check(0);
  CHECK(Save(pair.device, {}, {/*delta=*/true}).keys.empty());
}

TEST(ATableWithRowsAloneServesAndCatchesUpButCannotTrain) {
  TableOptions options = Uniform(4, kAdagrad);
  HostTable trainer(options);
  Train(trainer, KeyRange(0, 50), std::vector<float>(200, 1));
  options.rows_only = true;
  DeviceTable server(options, TheDevice());
  Load(server, Save(trainer));
  trainer.MarkSaved(1, trainer.stats().version);
  Remove(trainer, {3});
  Train(trainer, {4, 60}, std::vector<float>(8, 1));
  Overlay(server, trainer);
  CHECK_SAME_BITS(Read(server, KeyRange(0, 70)), Read(trainer, KeyRange(0, 70)));
  CHECK_FAILS(Code::kFailedPrecondition, "cannot train", Train(server, {1}, {1, 1, 1, 1}));
}

TEST(CountsAndTimesThatItCannotKeepEndTheChainOfDeltas) {
  TableOptions options = Uniform(1);
  DeviceTable table(options, TheDevice());
  options.access_threshold = 2;
  HostTable admitting(options);
  Train(admitting, {1, 1, 2}, {1, 1, 1});
  const std::unique_ptr<Table> staged = table.Another(table.options());
  staged->Merge(Save(admitting).Piece(/*delta=*/false), {});
  table.Adopt(*staged, /*checkpoint=*/5);
  CHECK_EQ(Save(table).keys, {1});
  CHECK_EQ(table.stats().delta_base, 0);
}

TEST(ASavedKeyThatComesTwiceIsDamage) {
  DeviceTable table(Options(1), TheDevice());
  Assign(table, {9}, {1});
  CHECK_FAILS(Code::kDataLoss, "appears twice", Load(table, {{1, 2, 1}, {1, 2, 3}}));
  CHECK_EQ(Save(table).keys, {9});
}

TEST(ASampleIsSpreadOverTheTable) {
  DeviceTable table(Options(1), TheDevice());
  Assign(table, KeyRange(0, 100), std::vector<float>(100));
  for (const auto& [count, expected] :
       {std::pair<int64_t, std::vector<int64_t>>{4, {12, 37, 62, 87}},
        {0, {}},
        {500, KeyRange(0, 100)}}) {
    std::vector<int64_t> keys;
    std::vector<float> values;
    const auto allocate = [&](int64_t size, bool) {
      keys.resize(size);
      values.resize(size);
      return ExportArrays{keys.data(), values.data()};
    };
    table.Sample(count, allocate, {});
    CHECK_EQ(keys, expected);
  }
}

TEST(EachOptionThatItCannotHonourIsRefusedByName) {
  const std::pair<const char*, std::function<void(TableOptions&)>> refused[] = {
      {"row_dtype", [](TableOptions& o) { o.row_type = RowType::kBFloat16; }},
      {"when_full", [](TableOptions& o) { o.when_full = WhenFull::kLru; }},
      {"keep_strings", [](TableOptions& o) { o.keeps_strings = true; }},
      {"ssd_data_path", [](TableOptions& o) { o = OnDisk(o, 1); }},
      {"access_threshold", [](TableOptions& o) { o.access_threshold = 2; }},
      {"eviction_threshold", [](TableOptions& o) { o.eviction_threshold = 2; }}};
  for (const auto& [name, set] : refused) {
    TableOptions options = Options(1);
    set(options);
    CHECK_FAILS(Code::kInvalidArgument, name, DeviceTable(options, TheDevice()));
  }
}

// A device on which the test says how many more allocations succeed.
struct Rationed {
  std::shared_ptr<gpu::Device> Open() {
    const gpu::Allocator pool = gpu::PoolAllocator(0, nullptr);
    const auto allocate = [this, pool](int64_t bytes) -> void* {
      if (left == 0) return nullptr;
      --left, ++held;
      return pool.allocate(bytes);
    };
    const auto free = [this, pool](void* memory) { --held, pool.free(memory); };
    return gpu::OpenDevice(0, nullptr, {allocate, free});
  }
  int64_t left = INT64_MAX, held = 0;
};

TEST(WhereverTheDeviceRunsOutOfMemoryNothingChanges) {
  const TableOptions options = Uniform(600, kAdagrad);
  const std::vector<int64_t> first = KeyRange(0, 500), more = KeyRange(400, 700);
  const std::vector<float> values(more.size() * options.dim, 0.5);
  HostTable ahead(options);
  Assign(ahead, first, values);
  ahead.MarkSaved(1, ahead.stats().version);
  Remove(ahead, {1, 2});
  Train(ahead, more, values);
  const std::function<void(Table&)> calls[] = {[&](Table& table) { Train(table, more, values); },
                                               [&](Table& table) { Assign(table, more, values); },
                                               [&](Table& table) { Remove(table, more); },
                                               [&](Table& table) { Load(table, Save(ahead)); },
                                               [&](Table& table) { Overlay(table, ahead); }};
  for (const auto& call : calls) {
    Rationed memory;
    {
      DeviceTable table(options, memory.Open());
      HostTable expected(options);
      Assign(table, first, values);
      Assign(expected, first, values);
      const Saved before = Save(table);
      for (int64_t allowed = 0;; ++allowed) {
        const Case name("call ", &call - calls, " with ", allowed, " allocations");
        memory.left = allowed;
        try {
          call(table);
          CHECK(allowed > 0);
          break;
        } catch (const Error& error) {
          CHECK_EQ(error.code(), Code::kResourceExhausted);
        }
        memory.left = INT64_MAX;
        CHECK(Save(table) == before);
      }
      memory.left = INT64_MAX;
      call(expected);
      CheckAlike(table, expected);
    }
    CHECK_EQ(memory.held, 0);
  }
}

TEST(RemovingKeysGivesTheirMemoryBack) {
  DeviceTable table(Options(64), TheDevice());
  const int64_t empty = table.stats().bytes;
  const std::vector<int64_t> keys = KeyRange(0, 50000);
  Assign(table, keys, std::vector<float>(keys.size() * 64));
  CHECK(table.stats().bytes > 50000 * 256);
  Remove(table, keys);
  CHECK_EQ(table.stats().bytes, empty);
}

TEST(ALookupSeesAllOfAStepOrNoneWhileTheTableGrows) {
  DeviceTable table(Options(4), TheDevice());
  std::atomic<bool> done{false}, torn{false};
  std::thread reader([&] {
    while (!done) {
      const std::vector<float> read = Read(table, KeyRange(0, 50));
      if (std::count(read.begin(), read.end(), read[0]) != 200) torn = true;
    }
  });
  for (int step = 1; step <= 30; ++step) {
    Train(table, KeyRange(0, 200 * step), std::vector<float>(800 * step, 1));
  }
  done = true;
  reader.join();
  CHECK(!torn);
  CHECK_EQ(Read(table, {0}), {-30, -30, -30, -30});
}

}  // namespace
}  // namespace mxrec::testing
