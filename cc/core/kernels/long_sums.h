// A float sum of n terms can be off by n / 2^25 of itself, and stops growing at 2^24 equal terms.
// So a bag, or a row's gradient, of more than kLongSum terms is summed in blocks of kSumBlock, and
// the blocks in double. That costs next to nothing, and holds the error to that of one block.
//
// The Python package has the same two numbers, for its reductions in stock ops.
#pragma once

namespace mxrec {

inline constexpr int kLongSum = 4096;
inline constexpr int kSumBlock = 256;

}  // namespace mxrec
