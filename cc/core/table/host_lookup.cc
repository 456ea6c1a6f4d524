// HostTable: lookups.
#include <algorithm>

#include "cc/core/base/distinct_keys.h"
#include "cc/core/base/error.h"
#include "cc/core/table/host_table.h"
#include "cc/core/table/rowless.h"

namespace mxrec {

// Finds the values that each id of one lookup reads, in a table that stores them as T.
template <class T>
class HostTable::Resolution {
 public:
  Resolution(const HostTable& table, const LookupRequest& request)
      : table_(table), store_(*table.store_), request_(request) {
    if (request.default_row == nullptr) return;
    default_row_ = Uninitialized<T>(table.dim());
    table.bare_layout_.WriteValues(request.default_row, default_row_.get());
  }

  void Pool(const PoolOutputs<float>& outputs, const Workers& workers) const {
    const int dim = table_.dim();
    if (IsDefaultExact()) {
      return mxrec::Pool<T>(request_.reduction, dim, std::cref(*this), outputs, workers);
    }
    // The default row is not to be rounded, so the others are widened to stand beside it.
    const auto widened = [&](Resolving<float>& range) {
      const Buffer<const T*> addresses = Uninitialized<const T*>(range.size);
      Resolving<T> stored{range.begin, range.size, addresses.get(), range.rows};
      const bool gaps = (*this)(stored);
      float* wide = range.Keep(range.size * dim);
      for (int64_t i = 0; i < range.size; ++i, wide += dim) {
        const bool is_row = addresses[i] != nullptr && addresses[i] != default_row_.get();
        if (is_row) table_.bare_layout_.ReadValues(addresses[i], wide);
        range.addresses[i] = is_row ? wide : addresses[i] ? request_.default_row : nullptr;
      }
      return gaps;
    };
    mxrec::Pool<float>(request_.reduction, dim, std::cref(widened), outputs, workers);
  }

  // Brings every row into RAM first, which needs the write lock.
  void Pin(const Workers& workers) {
    const int64_t ids = request_.reduction.bags.ids();
    rows_ = Uninitialized<Row>(ids);
    workers.ForRanges(ids, RowsPerTask(0), [&](int64_t begin, int64_t end) {
      store_.index().FindMany(request_.keys + begin, end - begin, &rows_[begin]);
    });
    pinned_.emplace(store_, std::vector<RowList>{{rows_.get(), ids}}, /*use=*/true, workers);
    table_.misses_ += pinned_->misses();
  }

  bool operator()(Resolving<T>& range) const {
    if (pinned_) {
      std::copy_n(&rows_[range.begin], range.size, range.rows);
    } else {
      store_.index().FindMany(request_.keys + range.begin, range.size, range.rows);
    }
    const int64_t rowless =
        store_.cache() && !pinned_
            ? ReadThrough(range)
            : Point(pinned_ ? pinned_->frames(0) + range.begin : range.rows, range);
    if (store_.cache()) table_.reads_ += range.size - rowless;
    return (rowless > 0 || table_.padding_.any()) && FillIn(range, rowless);
  }

 private:
  bool IsDefaultExact() const {
    if (!table_.bare_layout_.half_width() || !default_row_) return true;
    std::vector<float> wide(table_.dim());
    table_.bare_layout_.ReadValues(default_row_.get(), wide.data());
    return std::equal(wide.begin(), wide.end(), request_.default_row);
  }

  // Returns how many ids have no frame. Their addresses are null.
  int64_t Point(const Row* frames, Resolving<T>& range) const {
    return ActiveKernels().point(store_.memory().floats(), frames, range.size,
                                 reinterpret_cast<const void**>(range.addresses));
  }

  // Reads the rows that are on disk, and leaves them there. Returns how many ids have no row.
  int64_t ReadThrough(Resolving<T>& range) const {
    const int dim = table_.dim();
    const Buffer<Row> frames = Uninitialized<Row>(range.size);
    const int64_t misses = store_.cache()->Locate({range.rows, range.size}, frames.get());
    const int64_t rowless = Point(frames.get(), range) - misses;
    T* const loaded = range.Keep(misses * dim);
    std::vector<Row> on_disk;
    for (int64_t i = 0; i < range.size; ++i) {
      if (frames[i] != kNoRow || range.rows[i] == kNoRow) continue;
      range.addresses[i] = loaded + on_disk.size() * dim;
      on_disk.push_back(range.rows[i]);
    }
    const auto copy = [&](int64_t i, const float* record) {
      table_.bare_layout_.CopyValues(record, loaded + i * dim);
    };
    store_.cache()->Read(on_disk, copy, {});
    table_.misses_ += misses;
    return rowless;
  }

  // Deals with padding and with keys that have no row. Returns whether any id is left unread.
  bool FillIn(Resolving<T>& range, int64_t rowless) const {
    const Padding& padding = table_.padding_;
    const int dim = table_.dim();
    const T* const default_row = default_row_.get();
    T* made_up = range.Keep(default_row == nullptr || padding.any_keys() ? rowless * dim : 0);
    std::pair<int64_t, const T*> recent[64] = {};  // so that a popular new key is made up once
    int64_t unread = 0, missed = 0;
    const auto fill_in = [&](int64_t i) {
      const int64_t key = request_.keys[range.begin + i];
      const bool padding_key = padding.IsPaddingKey(key);
      if (padding.IsUnread(key, request_.pooled)) {
        range.addresses[i] = nullptr;
        range.rows[i] = kLeftOut;
        ++unread;
        return;
      }
      missed += range.rows[i] == kNoRow && !padding_key;
      if (range.rows[i] == kNoRow && default_row != nullptr && !padding_key) {
        range.addresses[i] = default_row;
      } else if (range.rows[i] == kNoRow) {
        auto& [made_for, values] = recent[key * 0x9e3779b97f4a7c15 >> 58];
        if (values == nullptr || made_for != key) {
          table_.Initialize(made_for = key, made_up);
          values = std::exchange(made_up, made_up + dim);
        }
        range.addresses[i] = values;
      }
      if (padding_key) range.rows[i] = kLeftOut;
    };
    if (padding.any()) {
      for (int64_t i = 0; i < range.size; ++i) fill_in(i);
    } else {
      ForEachRowless(range.rows, 0, range.size, fill_in);
    }
    if (unread > 0) table_.looked_up_ -= unread;
    if (missed > 0) table_.missed_ += missed;
    return unread > 0;
  }

  const HostTable& table_;
  const RowStore& store_;
  const LookupRequest& request_;
  Buffer<T> default_row_;
  Buffer<Row> rows_;
  std::optional<PinnedRows> pinned_;
};

uint64_t HostTable::Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                           const Workers& workers) const {
  const int64_t ids = request.reduction.bags.ids();
  if (request.send_count > 0 && ids > request.send_count) {
    std::vector<int64_t> sent;
    std::copy_if(request.keys, request.keys + ids, std::back_inserter(sent),
                 [&](int64_t key) { return !padding_.IsUnread(key, request.pooled); });
    CheckSendCount(CountDistinct(sent), request.send_count);
  }
  const auto pool_as = [&](auto element, bool pin) {
    Resolution<decltype(element)> resolution(*this, request);
    if (pin) resolution.Pin(workers);
    looked_up_ += ids;
    resolution.Pool(outputs, workers);
    return index_version_;
  };
  const auto pool = [&](bool pin) {
    if (!bare_layout_.half_width()) return pool_as(float{}, pin);
    return options_.row_type == RowType::kFloat16 ? pool_as(Half{}, pin) : pool_as(BFloat16{}, pin);
  };
  if (request.before_update && !options_.ssd_folders.empty()) {
    const auto lock = LockBesideSnapshot();
    return pool(true);
  }
  const auto lock = ReadLock();
  return pool(false);
}

void HostTable::Prefetch(const int64_t* keys, int64_t count) const {
  auto lock = ReadLock();
  if (store_->cache() == nullptr) return;
  const Buffer<Row> rows = Uninitialized<Row>(count);
  store_->index().FindMany(keys, count, rows.get());
  const SlotFiles::ReadAhead reads = store_->cache()->PlanFetch({rows.get(), count});
  lock.unlock();
  reads.Start();
}

template <class Found>
void HostTable::FindEach(const int64_t* keys, int64_t count, const Workers& workers,
                         Found found) const {
  const auto lock = ReadLock();
  workers.ForRanges(count, RowsPerTask(0), [&](int64_t begin, int64_t end) {
    const Buffer<Row> rows = Uninitialized<Row>(end - begin);
    store_->index().FindMany(keys + begin, end - begin, rows.get());
    for (int64_t i = begin; i < end; ++i) found(i, rows[i - begin]);
  });
}

void HostTable::Contains(const int64_t* keys, int64_t count, bool* out,
                         const Workers& workers) const {
  FindEach(keys, count, workers, [out](int64_t i, Row row) { out[i] = row != kNoRow; });
}

void HostTable::Usage(const int64_t* keys, int64_t count, double* out,
                      const Workers& workers) const {
  if (!scored()) FailUnscored("usage");
  FindEach(keys, count, workers, [&](int64_t i, Row row) {
    out[i] = row != kNoRow ? counters_.usage.Usage(store_->Score(row)) : 0;
  });
}

}  // namespace mxrec
