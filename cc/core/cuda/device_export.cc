// DeviceTable: reading its rows out, at once or in pieces.
#include <algorithm>
#include <numeric>

#include "cc/core/cuda/device_table.h"

namespace mxrec::gpu {
namespace {

// Less than a slab, so that a table that has just failed to grow can still be saved.
constexpr int64_t kCopiedBytes = 2 << 20;

}  // namespace

// A position counts through the keys in the change log, in a delta, and then on through the rows.
void DeviceTable::ExportRows(const ExportRange& range, const AllocateExport& allocate,
                             const Workers&, Exported& exported) const {
  const int64_t first_row = range.delta ? changes_.keys().size() : 0;
  const int64_t end = first_row + store_->size();
  int64_t at = std::clamp<int64_t>(range.start, range.rows_only ? first_row : 0, end);
  int64_t room = std::max<int64_t>(range.max_bytes, 1);
  if (at < first_row) {
    const auto from = changes_.keys().begin() + at;
    const std::vector<int64_t> keys(from, from + std::min(first_row - at, 1 + room / 8));
    const std::vector<Row> found = store_->Find(keys.data(), keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      if (found[i] == kNoRow) exported.removed.push_back(keys[i]);
    }
    at += keys.size();
    room -= 8 * keys.size();
  }
  std::vector<Row> rows;
  if (const int64_t most = 1 + room / store_->rows().row_bytes(); room > 0 && range.delta) {
    at = first_row + store_->ListChanged(at - first_row, most, rows);
  } else if (room > 0) {
    rows.resize(std::min(most, end - at));
    std::iota(rows.begin(), rows.end(), at);
    at += rows.size();
  }
  exported.next = at < end ? at : 0;
  CopyOut(rows, allocate);
}

void DeviceTable::Sample(int64_t count, const AllocateExport& allocate, const Workers&) const {
  const auto lock = ReadLock();
  const uint64_t size = store_->size(), wanted = std::clamp<int64_t>(count, 0, size);
  std::vector<Row> rows(wanted);
  for (uint64_t i = 0; i < wanted; ++i) rows[i] = (i * size + size / 2) / wanted;
  CopyOut(rows, allocate);
}

void DeviceTable::CopyOut(const std::vector<Row>& rows, const AllocateExport& allocate) const {
  const int64_t count = rows.size(), step = 1 + kCopiedBytes / store_->rows().row_bytes();
  const ExportArrays out = allocate(count, /*timed=*/false);
  const int64_t width = out.state != nullptr ? state_width() : 0;
  for (int64_t begin = 0; begin < count; begin += step) {
    const int64_t size = std::min(step, count - begin);
    Scratch scratch(*device_);
    const ReadRows read{{store_->rows(), size},
                        scratch.Upload(&rows[begin], size),
                        scratch.Allocate<int64_t>(size),
                        scratch.Allocate<float>(size * dim()),
                        scratch.Allocate<float>(size * width)};
    device_->Launch(read);
    device_->Download(out.keys + begin, read.keys, size);
    device_->Download(out.values + begin * dim(), read.values, size * dim());
    device_->Download(out.state + begin * width, read.state, size * width);
  }
}

}  // namespace mxrec::gpu
