// Turns the coordinates of a sparse tensor, in any order, into bags.
#pragma once

#include <cstdint>

namespace mxrec {

// The number of bags when the first `bag_axes` axes of `shape` pick the bag.
int64_t CountSparseBags(const int64_t* shape, int bag_axes);

// `coordinates` is [count, rank]. Writes the bags' offsets, the last one included, and the entries
// in bag order. Entries of one bag keep their order.
void SortIntoBags(const int64_t* coordinates, int64_t count, const int64_t* shape, int rank,
                  int bag_axes, int64_t* offsets, int64_t* order);

}  // namespace mxrec
