// The format of a ticket, which stands in for a table's gradient while Keras handles it.
//
// A table's gradient has no fixed shape, so it cannot pass through Keras. The table's Ledger keeps
// it in a numbered slot, and Keras gets a *ticket* instead: a vector of fixed size that is zero
// except in the four floats of that slot. Tickets can be added and scaled like the gradients that
// they stand for.
//
// A slot's first two floats are (w, w * code), where `w` carries the scaling. `code` comes from the
// slot's *generation*, which changes each time that the slot is reused. A stale ticket, or another
// table's, is therefore an error and is never taken for another lookup's gradient.
//
// The other two floats are zero unless they carry a norm (see gradient_norm.h). They keep a fixed
// ratio under any scaling, so a changed ratio shows that the ticket was clipped value by value.
#pragma once

#include <cstdint>
#include <optional>

namespace mxrec {

inline constexpr int kTicketSlots = 1024;
inline constexpr int kTicketSize = 4 * kTicketSlots;

uint16_t NextGeneration(uint16_t generation);

// Makes a slot of the ticket stand for its gradient, with a weight of 1.
void WriteSlot(float* ticket, int slot, uint16_t generation);
// Returns true if the slot still has the code that WriteSlot wrote for this generation, unscaled.
bool HasUnscaledCode(const float* ticket, int slot, uint16_t generation);

// Returns the first slot from `first` on that is not all zeros, or kTicketSlots if there is none.
int NextUsedSlot(const float* ticket, int first);
// Returns the factor by which the slot has been scaled, or nothing if its code is not that of this
// generation.
std::optional<double> ReadWeight(const float* ticket, int slot, uint16_t generation);

// Returns what the slot's first two floats add to the ticket's squared norm.
double SquaredNormOfCode(const float* ticket, int slot);
// Writes the slot's last two floats, so that they have this L2 norm.
void WriteNorm(float* ticket, int slot, double norm);
// Gives a used slot a norm that exceeds any limit. Clipping by a norm then shrinks the slot so far
// that DetectClipping can tell it from a plain rescaling.
void WriteUnknownNorm(float* ticket, int slot);

// The kinds of clipping that leave a ticket with a weight that is wrong for its gradient.
enum class BadClipping { kNone, kByUnknownNorm, kByValue };
BadClipping DetectClipping(const float* ticket, int slot);

}  // namespace mxrec
