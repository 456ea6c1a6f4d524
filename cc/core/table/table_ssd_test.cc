// A table with a disk tier, against one that is all in RAM.
#include <atomic>
#include <thread>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

TEST(TableSsdTest, AnySizeOfRamTierGivesTheSameBits) {
  TableOptions options =
      Options(70, {"rowwise_adagrad", {{"initial_accumulator_value", 1}, {"epsilon", 0}}});
  options.initializer = {Initializer::Kind::kUniform, 0, 1};
  options.access_threshold = 2;
  options.eviction_threshold = 12;
  ThreadPool pool(2);
  for (const int64_t ram_rows : {1, 150, 1500}) {
    SCOPED_TRACE(Text("RAM rows ", ram_rows));
    HostTable flat(options), tiered(OnDisk(options, ram_rows));
    Random random(ram_rows);
    for (int call = 0; call < 120; ++call) {
      std::vector<int64_t> keys(random.Below(900));
      for (int64_t& key : keys) key = random.Below(1 + random.Below(6000));
      const std::vector<float> values = random.Values(keys.size() * 70);
      const int64_t choice = random.Below(12);
      LookupRequest request;
      request.before_update = choice % 2;
      for (Table* table : {&flat, &tiered}) {
        Looked looked = Look(*table, Batch::Unpooled(keys), request, pool.workers());
        looked.upstream = values;
        if (choice < 8) Apply(*table, {looked.Gradient()}, 0.5, pool.workers());
        if (choice == 8) Assign(*table, keys, values);
        if (choice == 9) Remove(*table, keys);
        if (choice == 10) table->Evict();
        if (choice == 11) Load(*table, Save(*table, pool.workers()), pool.workers());
      }
      ASSERT_TRUE(SameBits(Read(tiered, keys), Read(flat, keys)));
      ASSERT_LE(tiered.stats().keys - tiered.stats().disk_keys, ram_rows);
    }
    ASSERT_TRUE(Save(tiered) == Save(flat));
  }
}

TEST(TableSsdTest, ReadersSeeWholeStepsWhileRowsMoveBetweenTheTiers) {
  HostTable table(OnDisk(Options(4), 40));
  const std::vector<int64_t> keys = KeyRange(0, 100);
  std::atomic<bool> done{false}, torn{false};
  std::thread reader([&] {
    for (LookupRequest request; !done; request.before_update = !request.before_update) {
      const std::vector<float> out = Look(table, Batch::Unpooled(keys), request).out;
      if (out != std::vector(out.size(), out[0])) torn = true;
    }
  });
  for (int step = 0; step < 200; ++step) Train(table, keys, std::vector<float>(400, 1));
  done = true;
  reader.join();
  ASSERT_FALSE(torn);
  ASSERT_EQ(Read(table, {99}), Floats({-200, -200, -200, -200}));
}

}  // namespace
}  // namespace mxrec::testing
