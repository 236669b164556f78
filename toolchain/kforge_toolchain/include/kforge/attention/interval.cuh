// Interval arithmetic on positions, which tells from a tile's corners whether a mask keeps all of it, some or none.
// A truth value is an interval too: `low` says that it holds everywhere, and `high` that it may hold somewhere.
#pragma once

#include "kforge/numbers.cuh"

namespace kforge::attention {

struct Interval {
  int64_t low, high;

  // One axis of an index that counts through several.
  KFORGE_DEVICE Interval axis(unsigned stride, unsigned size) const {
    const unsigned first = unsigned(low) / stride, last = unsigned(high) / stride;
    return first / size == last / size ? Interval{first % size, last % size} : Interval{0, size - 1};
  }
};

// The operators have NumPy's names.
namespace interval {

KFORGE_DEVICE Interval point(int64_t a) { return {a, a}; }
KFORGE_DEVICE Interval negative(Interval a) { return {-a.high, -a.low}; }
KFORGE_DEVICE Interval add(Interval a, Interval b) { return {a.low + b.low, a.high + b.high}; }
KFORGE_DEVICE Interval subtract(Interval a, Interval b) { return add(a, negative(b)); }
KFORGE_DEVICE Interval maximum(Interval a, Interval b) { return {greatest(a.low, b.low), greatest(a.high, b.high)}; }
KFORGE_DEVICE Interval minimum(Interval a, Interval b) { return {least(a.low, b.low), least(a.high, b.high)}; }
KFORGE_DEVICE Interval absolute(Interval a) { return maximum(maximum(a, negative(a)), point(0)); }
KFORGE_DEVICE Interval hull(Interval a, Interval b) { return {least(a.low, b.low), greatest(a.high, b.high)}; }
KFORGE_DEVICE Interval where(Interval is, Interval a, Interval b) { return is.low ? a : is.high ? hull(a, b) : b; }

KFORGE_DEVICE Interval multiply(Interval a, Interval b) {
  return hull(hull(point(a.low * b.low), point(a.low * b.high)), hull(point(a.high * b.low), point(a.high * b.high)));
}

// `b` is a point.
KFORGE_DEVICE Interval floor_divide(Interval a, Interval b) {
  return hull(point(floor_div(a.low, b.low)), point(floor_div(a.high, b.low)));
}

KFORGE_DEVICE Interval less(Interval a, Interval b) { return {a.high < b.low, a.low < b.high}; }
KFORGE_DEVICE Interval greater(Interval a, Interval b) { return less(b, a); }
KFORGE_DEVICE Interval logical_not(Interval a) { return {!a.high, !a.low}; }
KFORGE_DEVICE Interval logical_and(Interval a, Interval b) { return {a.low && b.low, a.high && b.high}; }
KFORGE_DEVICE Interval logical_or(Interval a, Interval b) { return {a.low || b.low, a.high || b.high}; }
KFORGE_DEVICE Interval less_equal(Interval a, Interval b) { return logical_not(less(b, a)); }
KFORGE_DEVICE Interval greater_equal(Interval a, Interval b) { return logical_not(less(a, b)); }
KFORGE_DEVICE Interval not_equal(Interval a, Interval b) { return logical_or(less(a, b), less(b, a)); }
KFORGE_DEVICE Interval equal(Interval a, Interval b) { return logical_not(not_equal(a, b)); }

}  // namespace interval
}  // namespace kforge::attention
