#include "cc/core/cuda/device_store.h"

#include <algorithm>

namespace mxrec::gpu {
namespace {

// Small beside any GPU, and yet the addresses of a full GPU's slabs stay in its cache.
constexpr int64_t kMostSlabBytes = 8 << 20;
// This many keys fill whole cache lines, so that the floats after them start at one.
constexpr int kLeastSlabShift = 5;
constexpr int64_t kLeastSlots = 1024;

// An index is built at most half full, and built anew when this share of its slots has been used.
constexpr double kMostLoad = 0.625;

int64_t SlotsFor(int64_t keys) {
  int64_t slots = kLeastSlots;
  while (slots < 2 * keys) slots *= 2;
  return slots;
}

}  // namespace

DeviceStore::DeviceStore(Device& device, int dim, const RowLayout& layout, int64_t capacity)
    : device_(device), rows_{nullptr, kLeastSlabShift, dim, layout.floats(), layout.scalars()} {
  while (slab_rows() < capacity && 2 * slab_rows() * rows_.row_bytes() <= kMostSlabBytes) {
    ++rows_.shift;
  }
  Reindex(0);
}

int64_t DeviceStore::bytes() const {
  return slabs_.size() * slab_rows() * rows_.row_bytes() + slot_count() * sizeof(IndexView::Slot);
}

std::vector<Row> DeviceStore::Find(const int64_t* keys, int64_t count) const {
  Scratch scratch(device_);
  Row* const rows = scratch.Allocate<Row>(count);
  device_.Launch(FindRows{index_, scratch.Upload(keys, count), count, rows});
  return device_.Read(rows, count);
}

void DeviceStore::Reserve(int64_t more) {
  try {
    AddSlabs(size_ + more);
    if (used_slots_ + more > kMostLoad * slot_count()) Reindex(size_ + more);
  } catch (...) {
    Trim();
    throw;
  }
}

void DeviceStore::AddSlabs(int64_t rows) {
  int64_t known = slabs_.size();
  const int64_t needed = (rows + slab_rows() - 1) / slab_rows();
  if (needed <= known) return;
  for (int64_t i = known; i < needed; ++i) {
    slabs_.push_back(device_.Allocate<char>(slab_rows() * rows_.row_bytes()));
  }
  Array<char*> larger = device_.Allocate<char*>(needed > most_slabs_ ? 2 * needed : 0);
  if (larger) known = 0;
  std::vector<char*> addresses;
  for (int64_t i = known; i < needed; ++i) addresses.push_back(slabs_[i].get());
  device_.Upload((larger ? larger : slab_addresses_).get() + known, addresses.data(),
                 needed - known);
  if (!larger) return;
  slab_addresses_ = std::move(larger);
  most_slabs_ = 2 * needed;
  rows_.slabs = slab_addresses_.get();
}

void DeviceStore::Reindex(int64_t keys) {
  const int64_t count = SlotsFor(keys);
  slots_ = device_.Allocate<IndexView::Slot>(count);
  index_.slots = slots_.get();
  index_.mask = count - 1;
  device_.Fill(index_.slots, count, 0xff);
  device_.Launch(IndexRows{index_, rows_, 0, size_});
  used_slots_ = size_;
}

void DeviceStore::Append(int64_t count) {
  device_.Launch(IndexRows{index_, rows_, static_cast<Row>(size_), count});
  size_ += count;
  used_slots_ += count;
}

void DeviceStore::Trim() { slabs_.resize((size_ + slab_rows() - 1) / slab_rows()); }

DeviceStore::Removal DeviceStore::Plan(Scratch& scratch, const std::vector<Row>& rows,
                                       int64_t appended) const {
  const int64_t count = rows.size(), end = size_ + appended, kept = end - count;
  const auto beyond = std::lower_bound(rows.begin(), rows.end(), kept);
  std::vector<Row> from;
  auto leaving = beyond;
  for (int64_t row = kept; row < end; ++row) {
    leaving != rows.end() && *leaving == row ? void(++leaving) : from.push_back(row);
  }
  const Row* const uploaded = scratch.Upload(rows);
  return {count, beyond - rows.begin(), uploaded, scratch.Upload(from), uploaded};
}

void DeviceStore::Remove(const Removal& removal) {
  device_.Launch(UnindexRows{index_, rows_, removal.rows, removal.count});
  device_.Launch(MoveRows{{rows_, removal.moves}, index_, removal.from, removal.to});
  size_ -= removal.count;
  Trim();
  try {
    if (slot_count() > 4 * SlotsFor(size_)) Reindex(size_);
  } catch (const Error&) {
    // The large index works as well.
  }
}

void DeviceStore::ForgetChanges() { device_.Launch(gpu::ForgetChanges{rows_, size_}); }

int64_t DeviceStore::ListChanged(int64_t first, int64_t most, std::vector<Row>& rows) const {
  std::vector<uint8_t> changed;
  int64_t row = first;
  for (size_t i = 0; row < size_ && static_cast<int64_t>(rows.size()) < most; ++row, ++i) {
    if (i == changed.size()) {
      const int64_t within = row % slab_rows();
      const char* const flags =
          slabs_[row / slab_rows()].get() + (rows_.row_bytes() - 1) * slab_rows();
      changed = device_.Read(reinterpret_cast<const uint8_t*>(flags) + within,
                             std::min(slab_rows() - within, size_ - row));
      i = 0;
    }
    if (changed[i] != 0) rows.push_back(row);
  }
  return row;
}

WantedKeys::WantedKeys(Scratch& scratch, const int64_t* keys, Row* rows, int64_t count) {
  const int64_t slots = SlotsFor(count);
  ids = {keys,
         rows,
         count,
         scratch.Filled<uint32_t>(slots, 0xff),
         static_cast<uint64_t>(slots - 1),
         NewSalt(),
         scratch.Allocate<uint32_t>(count),
         scratch.Allocate<int32_t>(count)};
  if (count == 0) return;
  Device& device = scratch.device();
  device.Launch(ClaimKeys{ids});
  device.Launch(MarkFirsts{ids});
  device.RunningSum(ids.marks, count);
  distinct = device.ReadOne(ids.marks + count - 1);
}

}  // namespace mxrec::gpu
