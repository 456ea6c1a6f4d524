#include <algorithm>
#include <set>

#include "cc/core/storage/row_store.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

TEST(RowsByTurnTest, TheBitsOfATurnNeverChange) { ASSERT_EQ(TurnBits(0), 0xbeeb8da1658eec67u); }

SERIAL_TEST(RowsByTurnTest, ATurnHasExactlyItsKeysWhileKeysComeAndGo) {
  Random random(1);
  RowStore store(1, 0);
  std::set<int64_t> keys;
  for (int round = 0; round < 60; ++round) {
    std::vector<int64_t> fresh(random.Below(700));
    for (int64_t& key : fresh) keys.insert(key = random.Bits());
    std::vector<Row> rows(fresh.size());
    store.Insert(fresh.data(), fresh.size(), rows.data(), {});
    for (auto key = keys.begin(); key != keys.end();) {
      key = random.OneIn(30) && store.Erase(*key) ? keys.erase(key) : std::next(key);
    }
    if (round == 40) store.Compact([](Row, Row) {});

    for (int64_t period = 1; period <= 1024; period *= 2) {
      const uint64_t turn = random.Below(period);
      SCOPED_TRACE(Text("round ", round, ", turn ", turn, " of ", period));
      std::vector<int64_t> found, expected;
      for (const Row row : store.InTurn(period, turn)) found.push_back(store.Key(row));
      std::sort(found.begin(), found.end());
      std::copy_if(keys.begin(), keys.end(), std::back_inserter(expected),
                   [&](int64_t key) { return TurnBits(key) % period == turn; });
      ASSERT_EQ(found, expected);
    }
  }
}

}  // namespace
}  // namespace mxrec::testing
