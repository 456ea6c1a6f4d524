#include "cc/core/training/ticket.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace mxrec {
namespace {

// The `w` of an unscaled ticket. It is small, so that a ticket can have a small gradient's norm.
constexpr float kUnit = 0x1p-20f;
// It is odd, so that a slot uses every code before it repeats one, and large, so that successive
// codes lie far apart.
constexpr uint16_t kGenerationStride = 40503;
// This is a quarter of the gap between two codes, and allows for some thirty float roundings.
constexpr double kCodeTolerance = 0x1p-18;
// The ratio of a norm's second float to its first. The second is too small to add to the norm.
constexpr float kNormRatio = 0x1p-12f;
// The ratio of an unknown norm to `w`. Clipping that norm to a million leaves kLeastWeight.
constexpr float kUnknownNorm = 0x1p70f, kLeastWeight = 0x1p-30f;

float CodeOf(uint16_t generation) { return 1 + generation * 0x1p-16f; }

}  // namespace

uint16_t NextGeneration(uint16_t generation) { return generation + kGenerationStride; }

void WriteSlot(float* ticket, int slot, uint16_t generation) {
  float* const f = ticket + 4 * slot;
  f[0] = kUnit;
  f[1] = kUnit * CodeOf(generation);
}

bool HasUnscaledCode(const float* ticket, int slot, uint16_t generation) {
  return ticket[4 * slot + 1] == kUnit * CodeOf(generation);
}

int NextUsedSlot(const float* ticket, int first) {
  for (int slot = first; slot < kTicketSlots; ++slot) {
    const float* const f = ticket + 4 * slot;
    // Most slots have no bit set, which is quicker to test. Scaling can also leave -0.
    uint64_t bits[2];
    std::memcpy(bits, f, sizeof bits);
    if ((bits[0] | bits[1]) == 0 || (f[0] == 0 && f[1] == 0 && f[2] == 0 && f[3] == 0)) continue;
    return slot;
  }
  return kTicketSlots;
}

std::optional<double> ReadWeight(const float* ticket, int slot, uint16_t generation) {
  const float* const f = ticket + 4 * slot;
  // In an accumulation that release 0.2 saved, a negative pair lies negated in the last two floats.
  const double weight = f[0] != 0 ? f[0] : -f[2], coded = f[0] != 0 ? f[1] : -f[3];
  if (!(std::abs(coded / weight - CodeOf(generation)) < kCodeTolerance)) return std::nullopt;
  return weight / kUnit;
}

double SquaredNormOfCode(const float* ticket, int slot) {
  const float* const f = ticket + 4 * slot;
  return double{f[0]} * f[0] + double{f[1]} * f[1];
}

void WriteNorm(float* ticket, int slot, double norm) {
  float* const f = ticket + 4 * slot;
  // A norm that overflows would make a finite gradient look as if it were not.
  f[2] = std::min<double>(norm, std::numeric_limits<float>::max());
  f[3] = f[2] * kNormRatio;
}

void WriteUnknownNorm(float* ticket, int slot) {
  float* const f = ticket + 4 * slot;
  if (f[0] == 0 || !std::isfinite(f[0] * kUnknownNorm)) return;
  f[2] = f[0] * kUnknownNorm;
  f[3] = f[2] * kNormRatio;
}

BadClipping DetectClipping(const float* ticket, int slot) {
  const float* const f = ticket + 4 * slot;
  // Below this size, the second float of a norm may have been flushed to zero.
  if (f[0] == 0 || std::abs(f[2]) < 0x1p-100f) return BadClipping::kNone;
  if (std::abs(f[2] / f[0] / kUnknownNorm - 1) < kCodeTolerance &&
      std::abs(f[0]) < kUnit * kLeastWeight) {
    return BadClipping::kByUnknownNorm;
  }
  const bool kept_ratio = std::abs(f[3] / f[2] / kNormRatio - 1) < kCodeTolerance;
  return kept_ratio ? BadClipping::kNone : BadClipping::kByValue;
}

}  // namespace mxrec
