#include "cc/core/bags/bags.h"

#include "cc/core/base/error.h"

namespace mxrec {

Bags::Bags(int64_t count, int64_t ids, int64_t width, const int64_t* offsets)
    : count_(count), ids_(ids), width_(width), offsets_(offsets) {
  if (count > kMaxIds || ids > kMaxIds) {
    FailInvalid("One call takes at most ", kMaxIds, " ids and as many bags, but got ", ids,
                " ids in ", count, " bags. Use a smaller batch.");
  }
}

Bags Bags::OfWidth(int64_t count, int64_t width) { return {count, count * width, width, nullptr}; }

int64_t CheckedIdCount(int64_t ids) { return Bags::OfWidth(ids, 1).ids(); }

Bags Bags::FromOffsets(const int64_t* offsets, int64_t size, int64_t ids, bool include_last) {
  if (size == 0 && include_last) {
    FailInvalid("offsets is empty, but include_last_offset needs it to end with the number of ",
                "indices, ", ids, ".");
  }
  if (size == 0 && ids > 0) {
    FailInvalid("offsets is empty, so the ", ids, " indices are in no bag. Pass offsets=[0] for ",
                "one bag.");
  }
  if (size > 0 && offsets[0] != 0) {
    FailInvalid("offsets[0] is ", offsets[0], ", but offsets must start at 0.");
  }
  for (int64_t i = 1; i < size; ++i) {
    if (offsets[i] < offsets[i - 1]) {
      FailInvalid("offsets must never decrease, but offsets[", i, "] is ", offsets[i], " after ",
                  offsets[i - 1], ".");
    }
    if (offsets[i] > ids) {
      FailInvalid("offsets[", i, "] is ", offsets[i], ", but no offset may pass the number of ",
                  "indices, ", ids, ".");
    }
  }
  if (include_last && offsets[size - 1] != ids) {
    FailInvalid("With include_last_offset, offsets must end with the number of indices, ", ids,
                ", but it ends with ", offsets[size - 1], ".");
  }
  return {size - include_last, ids, 0, offsets};
}

// A bag counts as one unit of work beside its ids, so that a run of empty bags is cut up too.
int64_t Bags::FirstBagFrom(int64_t work) const {
  return FirstBagWhere([&](int64_t bag) { return Start(bag) + bag >= work; });
}

}  // namespace mxrec
