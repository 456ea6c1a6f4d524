#include "cc/core/storage/key_index.h"

#include <unordered_map>

#include "cc/core/kernels/kernels.h"
#include "cc/core/testing/checks.h"
#include "cc/core/testing/random.h"
#include "cc/core/testing/thread_pool.h"

namespace mxrec::testing {
namespace {

using Model = std::unordered_map<int64_t, Row>;

Row Find(const Model& model, int64_t key) {
  const auto found = model.find(key);
  return found == model.end() ? kNoRow : found->second;
}

void CheckSame(const KeyIndex& index, const Model& model, const std::vector<int64_t>& keys) {
  std::vector<Row> expected, singly, together(keys.size());
  for (const int64_t key : keys) {
    expected.push_back(Find(model, key));
    singly.push_back(index.Find(key));
  }
  ASSERT_EQ(index.size(), model.size());
  ASSERT_EQ(singly, expected);
  for (const Kernels* kernels : SupportedKernels()) {
    ForceKernels(*kernels);
    index.FindMany(keys.data(), keys.size(), together.data());
    ASSERT_EQ(together, expected);
    std::fill(together.begin(), together.end(), kLeftOut);
  }
}

// Grows through many splits with erasures between them, shrinks, and grows again.
void CheckAgainstAMap(int64_t (*key_of)(uint64_t)) {
  std::vector<int64_t> keys(150000);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = key_of(i);
  Random random(1);
  KeyIndex index;
  Model model;
  for (const int erasures_in_ten : {1, 1, 9, 2}) {
    for (size_t i = 0; i < keys.size(); ++i) {
      const int64_t key = keys[random.Below(keys.size())];
      if (random.Below(10) < erasures_in_ten) {
        ASSERT_EQ(index.Erase(key), Find(model, key));
        model.erase(key);
      } else if (const Row row = random.Below(kMaxRows); model.emplace(key, row).second) {
        index.Insert(key, row);
      }
    }
    CheckSame(index, model, keys);
  }
  ASSERT_GT(index.bytes(), 8 * KeyIndex().bytes());
  ASSERT_LT(index.bytes(), 40 * static_cast<int64_t>(keys.size()));
}

SERIAL_TEST(KeyIndexTest, SequentialKeysBehaveAsInAMap) {
  CheckAgainstAMap([](uint64_t i) -> int64_t { return i - 1000; });
}

SERIAL_TEST(KeyIndexTest, KeysThatDifferOnlyInHighBitsBehaveAsInAMap) {
  CheckAgainstAMap([](uint64_t i) -> int64_t { return i << 46; });
}

SERIAL_TEST(KeyIndexTest, KeysAtBothExtremesBehaveAsInAMap) {
  CheckAgainstAMap([](uint64_t i) -> int64_t { return i % 2 ? INT64_MAX - i : INT64_MIN + i; });
}

SERIAL_TEST(KeyIndexTest, ScatteredKeysBehaveAsInAMap) {
  CheckAgainstAMap([](uint64_t i) -> int64_t { return Mix64(i); });
}

TEST(KeyIndexTest, NoKeyOrRowNumberIsReserved) {
  KeyIndex index;
  for (const int64_t key : std::vector<int64_t>{0, -1, 1, INT64_MIN, INT64_MAX, kNoRow, kLeftOut}) {
    for (const Row row : {Row{0}, Row{kMaxRows - 1}}) {
      ASSERT_EQ(index.Find(key), kNoRow);
      index.Insert(key, row);
      ASSERT_EQ(index.Find(key), row);
      ASSERT_EQ(index.Erase(key), row);
      ASSERT_EQ(index.Erase(key), kNoRow);
    }
  }
  ASSERT_EQ(index.size(), 0);
}

TEST(KeyIndexTest, FindManyTakesAnyNumberOfKeys) {
  KeyIndex index;
  Model model;
  std::vector<int64_t> keys;
  for (int64_t key = 0; key < 300; ++key) {
    CheckSame(index, model, keys);
    keys.push_back(key);
    if (key % 3 != 0) index.Insert(key, model[key] = 2 * key);
  }
}

TEST(KeyIndexTest, ReplacingKeysAtASteadySizeTakesNoMoreMemory) {
  constexpr int64_t kLive = 5000;
  KeyIndex index;
  for (int64_t key = 0; key < kLive; ++key) index.Insert(key, key);
  const int64_t bytes = index.bytes();
  for (int64_t key = 0; key < 60 * kLive; ++key) {
    ASSERT_EQ(index.Erase(key), key);
    index.Insert(key + kLive, key + kLive);
  }
  ASSERT_EQ(index.bytes(), bytes);
}

TEST(KeyIndexTest, ManyThreadsInsertWhileSegmentsSplit) {
  ThreadPool pool(3);
  for (const Workers& workers : {Workers(), pool.workers()}) {
    KeyIndex index;
    std::vector<int64_t> keys;
    std::vector<Row> rows;
    for (const int64_t more : {0, 1, 100000, 3000, 150000, 7}) {
      const int64_t known = keys.size();
      for (int64_t i = known; i < known + more; ++i) keys.push_back(-(i << 20)), rows.push_back(i);
      index.InsertMany(keys.data() + known, rows.data() + known, more, workers);
      std::vector<Row> found(keys.size());
      index.FindMany(keys.data(), keys.size(), found.data());
      ASSERT_EQ(found, rows);
      ASSERT_EQ(index.size(), known + more);
      ASSERT_EQ(index.Find(1), kNoRow);
    }
    for (const int64_t key : keys) index.Erase(key);
    ASSERT_EQ(index.size(), 0);
  }
}

}  // namespace
}  // namespace mxrec::testing
