#pragma once

#include <cstdint>

#include "cc/core/base/workers.h"

namespace mxrec {

// Notes that a call is about to read some of a variable's memory at random.
//
// TensorFlow allocates on small pages, where such reads miss the TLB. Once calls have read as much
// as a large variable holds, and so have paid for it, Linux is asked to move it onto huge pages.
// That changes no address and no value, and a kernel before 6.1 does it in its own time.
void NoteRandomReads(const void* variable, int64_t size, int64_t read, const Workers& workers);

}  // namespace mxrec
