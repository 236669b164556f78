// Exchanges between the lanes of a warp.
#include "internal.h"

namespace kfemu {
namespace {

struct Shuffle {
  uint64_t value, result;
  unsigned from_lane;
};

struct Gather {
  uint64_t value, *values;
  unsigned lanes;
};

void finish_sync(Warp&, unsigned) {}

// What a lane that takes no part would give is undefined, so it gives poison.
void finish_shuffle(Warp& warp, unsigned lanes) {
  for_bits(lanes, [&](int lane) {
    Shuffle& own = warp.slot<Shuffle>(lane);
    own.result = lanes >> own.from_lane & 1 ? warp.slot<Shuffle>(own.from_lane).value : ~uint64_t(0);
  });
}

void finish_ballot(Warp& warp, unsigned lanes) {
  unsigned yes = 0;
  for_bits(lanes, [&](int lane) { yes |= warp.slot<Votes>(lane).yes << lane; });
  for_bits(lanes, [&](int lane) { warp.slot<Votes>(lane) = {yes, lanes}; });
}

void finish_gather(Warp& warp, unsigned lanes) {
  uint64_t values[32] = {};
  for_bits(lanes, [&](int lane) { values[lane] = warp.slot<Gather>(lane).value; });
  for_bits(lanes, [&](int lane) {
    std::memcpy(warp.slot<Gather>(lane).values, values, sizeof values);
    warp.slot<Gather>(lane).lanes = lanes;
  });
}

}  // namespace

void sync_warp(unsigned mask) { meet({finish_sync, mask, 0, nullptr}, KFEMU_CALLER); }

uint64_t shuffle(unsigned mask, uint64_t value, unsigned from_lane) {
  Shuffle own{value, 0, from_lane % 32};
  meet({finish_shuffle, mask, 0, &own}, KFEMU_CALLER);
  return own.result;
}

Votes ballot(unsigned mask, bool vote) {
  Votes own{vote, 0};
  meet({finish_ballot, mask, 0, &own}, KFEMU_CALLER);
  return own;
}

unsigned gather(unsigned mask, uint64_t value, uint64_t (&values)[32]) {
  Gather own{value, values, 0};
  meet({finish_gather, mask, 0, &own}, KFEMU_CALLER);
  return own.lanes;
}

}  // namespace kfemu
