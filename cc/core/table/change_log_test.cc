#include "cc/core/table/change_log.h"

#include <set>

#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"

namespace mxrec::testing {
namespace {

std::vector<int64_t> NotedRows(const ChangeLog& log, int64_t end) {
  std::vector<int64_t> rows;
  for (Row row = log.rows().Next(0); row < end; row = log.rows().Next(row + 1)) {
    rows.push_back(row);
  }
  return rows;
}

TEST(ChangeLogTest, ALogNotesNothingWithoutABaseAndARestartEmptiesIt) {
  ChangeLog log;
  const Row row = 3;
  for (const int64_t base : {0, 7, 8}) {
    log.Restart(base);
    ASSERT_EQ(log.bytes(), 0);
    log.NoteRows(&row, 1, 10);
    log.NoteKey(5, 10);
    ASSERT_EQ(log.base(), base);
    ASSERT_EQ(NotedRows(log, 10).size(), base != 0);
    ASSERT_EQ(log.keys().size(), base != 0);
  }
}

TEST(ChangeLogTest, ALogHoldsTheRowsAndKeysOfASetWhileItsTableGrows) {
  ChangeLog log;
  log.Restart(1);
  std::set<int64_t> rows, keys;
  Random random(1);
  for (int64_t end = 1; end < 2000; end += random.Below(64)) {
    const Row noted[] = {kNoRow, Row(random.Below(end)), kLeftOut, Row(end - 1)};
    log.NoteRows(noted, 4, end);
    rows.insert({noted[1], noted[3]});
    const int64_t key = random.Below(40) - 20;
    log.NoteKey(key, end);
    keys.insert(key);

    const int64_t stop = random.Below(end + 100);
    ASSERT_EQ(NotedRows(log, stop), Ints(rows.begin(), rows.lower_bound(stop)));
  }
  log.DropRepeatedKeys();
  ASSERT_EQ(std::vector(log.keys().begin(), log.keys().end()), Ints(keys.begin(), keys.end()));
}

TEST(ChangeLogTest, ALogForgetsItsBaseOnceItsKeysOutnumberAMillionAndTheTables) {
  for (const int64_t table_size : {10, 1'200'000}) {
    ChangeLog log;
    log.Restart(1);
    int64_t noted = 0;
    while (log.base() != 0 && noted < 2'000'000) log.NoteKey(noted++, table_size);
    ASSERT_EQ(noted - 1, std::max<int64_t>(1 << 20, table_size));
    ASSERT_EQ(log.bytes(), 0);
  }
}

}  // namespace
}  // namespace mxrec::testing
