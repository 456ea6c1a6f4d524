#include "cc/core/kernels/kernels.h"

#include <strings.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "cc/core/base/error.h"

namespace mxrec {

extern const Kernels kBaselineKernels, kAvx2Kernels, kAvx512Kernels, kAvx512L2Kernels;

namespace {

std::atomic<const Kernels*> active{nullptr};

const Kernels* Choose() {
  const std::vector<const Kernels*> supported = SupportedKernels();
  const char* const wanted = std::getenv("MXREC_ISA");
  if (wanted == nullptr || *wanted == '\0') return supported.front();
  std::string names;
  for (const Kernels* kernels : supported) {
    if (strcasecmp(wanted, kernels->name) == 0) return kernels;
    names += std::string(" ") + kernels->name;
  }
  FailInvalid("MXREC_ISA is '", wanted, "'. Unset it, or use one that this processor runs:", names);
}

}  // namespace

// A system that does not know says 0.
const int64_t kBytesAhead =
    std::clamp<int64_t>(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32 << 10, 64 << 10) / 4;

#ifdef __x86_64__
const bool kIsIntel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
#else
const bool kIsIntel = false;
#endif

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> supported;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) return {&kBaselineKernels};
#ifndef MXREC_WITHOUT_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported = {&kAvx512L2Kernels, &kAvx512Kernels};
  }
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c") &&
      __builtin_cpu_supports("fma")) {
    supported.push_back(&kAvx2Kernels);
  }
#endif
  supported.push_back(&kBaselineKernels);
  return supported;
}

const Kernels& ActiveKernels() {
  const Kernels* kernels = active.load(std::memory_order_relaxed);
  if (kernels == nullptr) active.store(kernels = Choose(), std::memory_order_relaxed);
  return *kernels;
}

void SquareSum::Add(const UpdateJob& job) {
  ExactSum part;
  ActiveKernels().add_squares(job, part);
  const std::lock_guard lock(mutex_);
  total_.Add(part);
}

void ForceKernels(const Kernels& kernels) { active.store(&kernels, std::memory_order_relaxed); }

}  // namespace mxrec
