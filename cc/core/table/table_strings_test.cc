#include "cc/core/testing/checks.h"
#include "cc/core/testing/tables.h"

namespace mxrec::testing {
namespace {

using Strings = std::map<int64_t, std::string>;

TableOptions Keeping() {
  TableOptions options = Options(1);
  options.keeps_strings = true;
  return options;
}

KeyStrings SavedStrings(const Table& table) {
  std::vector<int64_t> keys;
  std::vector<float> values;
  ExportRange range;
  range.strings = true;
  const auto allocate = [&](int64_t count, bool) {
    keys.resize(count), values.resize(count);
    return ExportArrays{keys.data(), values.data()};
  };
  return table.Export(range, allocate, {}).strings;
}

Strings StringsOf(const Table& table) {
  Strings all;
  SavedStrings(table).ForEach([&](int64_t key, std::string_view text) { all[key] = text; });
  return all;
}

void TrainWith(Table& table, std::vector<int64_t> keys, std::vector<std::string_view> strings) {
  const Looked looked = Look(table, Batch::Unpooled(std::move(keys)));
  KeyGradient gradient = looked.Gradient();
  gradient.strings = strings.data();
  Apply(table, {gradient});
}

TEST(TableStringsTest, AStringLivesAsLongAsItsRow) {
  TableOptions options = Keeping();
  options.access_threshold = 2;
  HostTable table(options);
  TrainWith(table, {1, 1, 2, 3, 3, 4, 4}, {"one", "one", "pending", "", "", {}, {}});
  ASSERT_TRUE(StringsOf(table) == Strings({{1, "one"}, {3, ""}}));
  const int64_t bytes = table.stats().bytes;
  Remove(table, {1});
  ASSERT_EQ(table.stats().bytes, bytes - 32);
  Assign(table, {5}, {0});  // takes the row of key 1
  TrainWith(table, {4}, {"late"});
  ASSERT_TRUE(StringsOf(table) == Strings({{3, ""}, {4, "late"}}));
}

TEST(TableStringsTest, ANormKeepsNoString) {
  HostTable table(Keeping());
  Assign(table, {1}, {0});
  const Looked looked = Look(table, Batch::Unpooled({1, 2}));
  const std::string_view strings[] = {"old", "new"};
  KeyGradient gradient = looked.Gradient();
  gradient.strings = strings;
  ASSERT_TRUE(table.SquaredNorm({gradient}, {}) == 2);
  ASSERT_TRUE(StringsOf(table).empty());
}

TEST(TableStringsTest, AnImportTakesTheStringsOfItsOwnKeysAndRefusesDamagedOnes) {
  HostTable table(Keeping());
  const Saved rows{{1}, {0}};
  SavedPiece piece = rows.Piece(/*delta=*/false);
  piece.strings = {{2, 1}, {5, 3}, "otherown"};
  table.Import(piece, {});
  for (const int64_t length : {int64_t{4}, int64_t{-1}, INT64_MAX}) {
    piece.strings.lengths[1] = length;
    ASSERT_ERROR(Code::kDataLoss, "strings", table.Import(piece, {}));
  }
  ASSERT_TRUE(StringsOf(table) == Strings({{1, "own"}}));
}

}  // namespace
}  // namespace mxrec::testing
