// Saves and restores the gradients of an unfinished accumulation. Keras saves their tickets with
// the optimizer, so a restored table must still accept those tickets. Both functions are
// thread-safe.
#pragma once

#include <functional>
#include <vector>

#include "cc/core/training/ledger.h"

namespace mxrec {

// The gradients that an accumulating optimizer has yet to apply, with one term for each id.
// Checkpoints store these arrays as held_entries, held_loss_scales and so on.
struct AccumulatedGradients {
  std::vector<int64_t> entries;    // [count, 3]: slot, generation, number of terms
  std::vector<float> loss_scales;  // [count]
  std::vector<int64_t> keys;       // [terms]
  std::vector<float> shares;       // [terms]
  std::vector<float> upstream;     // [terms, dim]
  std::vector<int64_t> times;      // [terms]
  std::vector<int64_t> latest;     // [count]
  KeyStrings strings = {};         // of those keys, and perhaps of others
};

AccumulatedGradients ExportAccumulated(const Ledger& ledger);

// Checks `saved`, runs `import_rows`, and then makes the gradients pending again under their old
// tickets. If either of the first two throws, the ledger is unchanged.
void ImportAccumulated(Ledger& ledger, AccumulatedGradients saved,
                       const std::function<void()>& import_rows);

}  // namespace mxrec
