#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "cc/core/storage/row_memory.h"
#include "cc/core/storage/ssd/s3_fifo.h"
#include "cc/core/storage/ssd/slot_files.h"

namespace mxrec {

struct DiskOptions {
  std::vector<std::string> folders;  // none for a table that is all in RAM
  int64_t ram_rows = 0;
  std::string table;  // a name for messages
};

// Row numbers, among which kNoRow and kLeftOut may stand.
struct RowList {
  const Row* rows;
  int64_t count;
};
inline RowList ListOf(const std::vector<Row>& rows) {
  return {rows.data(), static_cast<int64_t>(rows.size())};
}

// Says where each row of an SSD table is: in a frame of RAM, or in a slot on disk, never both.
// Const methods are thread-safe; the rest need the table to themselves.
class RowCache {
 public:
  RowCache(RowMemory& memory, const DiskOptions& options);

  int64_t disk_rows() const { return files_.size(); }
  int64_t disk_bytes() const { return files_.file_bytes(); }
  int64_t bytes() const;
  SlabArray::View rows_of_frames() const { return row_in_.view(); }

  // Makes rows [0, count) usable. A row is nowhere until it is first fetched.
  void Reserve(int64_t count);
  void Erase(Row row);
  // Gives a row the number of one that is nowhere.
  void Move(Row from, Row to);
  // Every row from `count` on is nowhere. Gives memory back, and never throws.
  void Truncate(int64_t count);

  // Writes each row's frame, or kNoRow if it is not in RAM. Marks are copied. Returns how many
  // rows are not in RAM.
  int64_t Locate(RowList list, Row* frames) const;
  // Reads rows that are not in RAM, and leaves them on disk.
  void Read(const std::vector<Row>& rows, const SlotFiles::Consume& consume,
            const Workers& workers) const;
  // What a Fetch of these rows would read, to load them and to make room. kNoRow is a new row.
  SlotFiles::ReadAhead PlanFetch(RowList list) const;

  // Brings the rows into RAM, and returns their frames, which hold until Trim. The frames of rows
  // that were nowhere hold anything. `use` counts towards keeping a row. If it throws, every row
  // is still in RAM or on disk.
  struct Fetched {
    std::vector<std::vector<Row>> frames;  // for each list
    int64_t misses = 0;                    // entries whose row had to be brought
  };
  Fetched Fetch(const std::vector<RowList>& lists, bool use, const Workers& workers);
  // A fetch of more rows than the RAM tier holds borrows frames. This writes their rows to disk.
  void Trim(const Workers& workers);

 private:
  // kGhost is on disk too, after one use. The era in which the row left is added to it.
  enum Tag : uint16_t { kNowhere, kInRam, kOnDisk, kGhost };
  static constexpr uint16_t kWanted = 0x8000;  // set only within a fetch
  struct [[gnu::packed]] Place {
    uint32_t at;  // a frame or a slot
    uint16_t tag;
  };

  Place& PlaceOf(Row row) const { return *places_.At<Place>(row); }
  Row& RowIn(Row frame) const { return *row_in_.At<Row>(frame); }
  uint16_t Era() const;
  bool LeftRecently(Place place) const;

  // An entry of a list whose row is not in RAM.
  struct Miss {
    Row row;
    Row* frame;
  };

  // Roughly in the order of their slots, in which the page cache finds them sooner.
  std::vector<Row> DistinctRows(const std::vector<Miss>& misses);
  void MakeRoom(int64_t rows, const Workers& workers);
  void WriteOut(const std::vector<Row>& frames, const Workers& workers);
  void Load(const std::vector<Row>& rows, const Workers& workers);
  void Free(Row frame);

  RowMemory& memory_;
  const int64_t capacity_;
  SlotFiles files_;
  S3Fifo policy_;
  SlabArray places_{sizeof(Place)};
  SlabArray row_in_{sizeof(Row)};  // for each frame; kNoRow in a free one
  std::vector<Row> free_frames_;   // never borrowed ones
  int64_t rows_ = 0;
  int64_t frames_ = 0;     // those from capacity_ on are borrowed
  int64_t evictions_ = 0;  // how many rows have been moved from RAM to disk
};

}  // namespace mxrec
