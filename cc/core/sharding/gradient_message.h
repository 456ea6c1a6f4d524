// One table's share of the message that carries a rank's gradients to an owner.
#pragma once

#include <type_traits>

#include "cc/core/sharding/message_buffer.h"
#include "cc/core/table/table.h"

namespace mxrec {

struct GradientHeader {
  int64_t outcome;
  int64_t count;
  uint64_t plan;  // the RoutingPlan whose keys the owner has kept, or 0 if the keys follow
  int64_t latest;
  TimeScales times;
  LatestTimes all_latest;
  int64_t string_bytes;
  int64_t all_ids;
  int64_t shard_keys;     // see KeyGradient
  int32_t half_width;     // see WireBytes
  int32_t in_safe_range;  // see KeyGradient
};

// The header, and then arrays with an entry for each key. Times, occurrences and strings are sent
// only if the table has a use for them.
template <class Byte>
struct GradientMessage {
  template <class T>
  using Like = std::conditional_t<std::is_const_v<Byte>, const T, T>;

  static int64_t Bytes(const Table& table, const GradientHeader& header) {
    const int64_t count = header.count;
    return WholeLines(sizeof header +
                      PaddedBytes<int64_t>(count * ((header.plan == 0) + HasTimes(table))) +
                      PaddedBytes<uint32_t>(count * HasOccurrences(table)) +
                      PaddedBytes<int32_t>(count * HasStrings(table)) +
                      PaddedBytes<char>(header.string_bytes)) +
           WholeLines(count * WireBytes(table.dim(), header.half_width));
  }
  static bool HasTimes(const Table& table) {
    return table.options().eviction_threshold.has_value();
  }
  static bool HasOccurrences(const Table& table) {
    return table.options().access_threshold > 0 || table.options().scoring() == WhenFull::kLfu;
  }
  static bool HasStrings(const Table& table) { return table.options().keeps_strings; }

  // Takes what follows a header that has been taken.
  GradientMessage(MessageCursor<Byte>& cursor, const Table& table, Like<GradientHeader>& header)
      : header(&header),
        keys(Take<int64_t>(cursor, header.plan == 0)),
        times(Take<int64_t>(cursor, HasTimes(table))),
        occurrences(Take<uint32_t>(cursor, HasOccurrences(table))),
        lengths(Take<int32_t>(cursor, HasStrings(table))),
        text(cursor.template Take<Like<char>>(header.string_bytes)),
        sums(cursor.TakeRows(header.count, WireBytes(table.dim(), header.half_width))) {}

  Like<GradientHeader>* header;
  Like<int64_t>* keys;
  Like<int64_t>* times;
  Like<uint32_t>* occurrences;
  Like<int32_t>* lengths;  // of each key's string, or -1
  Like<char>* text;        // the strings, end to end
  Byte* sums;

 private:
  template <class T>
  Like<T>* Take(MessageCursor<Byte>& cursor, bool is_sent) const {
    return is_sent ? cursor.template Take<Like<T>>(header->count) : nullptr;
  }
};

}  // namespace mxrec
