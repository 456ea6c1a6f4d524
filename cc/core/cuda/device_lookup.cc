// DeviceTable: lookups.
#include <algorithm>
#include <cmath>

#include "cc/core/cuda/device_reduction.h"
#include "cc/core/cuda/device_table.h"

namespace mxrec::gpu {

uint64_t DeviceTable::Lookup(const LookupRequest& request, const PoolOutputs<float>& outputs,
                             const Workers&) const {
  if (request.on_device) return LookUpOnDevice(request, outputs);
  const int64_t ids = request.reduction.bags.ids(), bags = request.reduction.bags.count();
  Scratch scratch(*device_);
  LookupRequest uploaded = request;
  uploaded.keys = scratch.Upload(request.keys, ids);
  uploaded.reduction.weights = scratch.Upload(request.reduction.weights, ids);
  const int64_t values = bags * dim(), rows = outputs.rows ? ids : 0;
  const int64_t winners = outputs.winners ? values : 0,
                gathered = outputs.gathered ? ids * dim() : 0;
  const PoolOutputs<float> results{scratch.Allocate<float>(values), scratch.Allocate<Row>(rows),
                                   scratch.Allocate<int32_t>(winners),
                                   scratch.Allocate<float>(gathered)};
  const uint64_t index_version = LookUpOnDevice(uploaded, results);
  device_->Download(outputs.rows, results.rows, rows);
  device_->Download(outputs.winners, results.winners, winners);
  device_->Download(outputs.gathered, results.gathered, gathered);
  if (outputs.stride == 0 || outputs.stride == dim()) {
    device_->Download(outputs.out, results.out, values);
    return index_version;
  }
  const std::vector<float> packed = device_->Read(results.out, values);
  for (int64_t bag = 0; bag < bags; ++bag) {
    std::copy_n(&packed[bag * dim()], dim(), outputs.out + bag * outputs.stride);
  }
  return index_version;
}

uint64_t DeviceTable::LookUpOnDevice(const LookupRequest& request,
                                     const PoolOutputs<float>& outputs) const {
  const int64_t ids = request.reduction.bags.ids();
  Scratch scratch(*device_);
  Row* const rows = outputs.rows != nullptr ? outputs.rows : scratch.Allocate<Row>(ids);
  if (request.send_count > 0 && ids > request.send_count) {
    device_->Launch(WantRead{device_padding_, request.keys, ids, request.pooled, rows});
    CheckSendCount(WantedKeys(scratch, request.keys, rows, ids).distinct, request.send_count);
  }
  const float* const given = request.default_row;
  const auto is_zero = [](float x) { return x == 0 && !std::signbit(x); };
  const bool blank = given == nullptr || std::all_of(given, given + dim(), is_zero);
  const float* const default_row = blank ? zeros_ : scratch.Upload(given, dim());
  Origin* const origins = scratch.Allocate<Origin>(ids);
  const DeviceReduction reduction(scratch, request.reduction);

  // The stream orders these kernels before those of any change that takes the lock later.
  const auto lock = ReadLock();
  ids_ += ids;
  device_->Launch(ResolveKeys{store_->index(), store_->rows(), device_padding_, request.keys, ids,
                              request.pooled, given == nullptr, default_row, rows, origins,
                              tallies_});
  reduction.Pool(TableSource{origins, request.keys, initial()}, dim(),
                 padding_.any() ? rows : nullptr, outputs);
  return index_version_;
}

void DeviceTable::Contains(const int64_t* keys, int64_t count, bool* out, const Workers&) const {
  const auto lock = ReadLock();
  const std::vector<Row> rows = store_->Find(keys, count);
  std::transform(rows.begin(), rows.end(), out, [](Row row) { return row != kNoRow; });
}

}  // namespace mxrec::gpu
