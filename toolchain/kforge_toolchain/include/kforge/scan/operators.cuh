// What a scan computes. A thread `join`s its own few Terms and `lift`s them to a State, and the threads combine their
// States by `of`. From the `result` of all that comes before, a thread then `step`s through its Terms one by one.
#pragma once

#include "kforge/numbers.cuh"

namespace kforge {

// The running form of a reduction operator.
template <class Op>
struct Running {
  using Result = typename Op::Value;
  using Term = Result;
  using State = Result;
  static KFORGE_DEVICE Term neutral() { return Op::identity(); }
  static KFORGE_DEVICE Term join(Term earlier, Term later) { return Op::of(earlier, later); }
  static KFORGE_DEVICE State lift(Term term) { return term; }
  static KFORGE_DEVICE State of(State earlier, State later) { return Op::of(earlier, later); }
  static KFORGE_DEVICE Result result(State state) { return state; }
  static KFORGE_DEVICE Result step(Result last, Term term) { return Op::of(last, term); }
};

template <class T>
struct LogAddExp {
  using Value = T;
  static KFORGE_DEVICE T identity() { return -INFINITY; }
  static KFORGE_DEVICE T of(T a, T b) { return log_add_exp(a, b); }
};

// The product of a stretch may leave float's range where no running product does, as after a zero. So a State keeps its
// exponent apart.
template <>
struct Running<Prod<float>> {
  using Result = float;
  using Term = float;
  struct State { float mantissa; int exponent; };
  static KFORGE_DEVICE Term neutral() { return 1; }
  static KFORGE_DEVICE Term join(Term earlier, Term later) { return earlier * later; }
  static KFORGE_DEVICE State lift(Term term) {
    State state;
    state.mantissa = frexpf(term, &state.exponent);
    return state;
  }
  static KFORGE_DEVICE State of(State earlier, State later) {
    constexpr int FAR = 1 << 29;  // two such exponents still add up without overflow
    const float product = earlier.mantissa * later.mantissa;
    const bool is_low = fabsf(product) < 0.5f;
    const int exponent = earlier.exponent + later.exponent - is_low;
    return {is_low ? 2 * product : product, least(greatest(exponent, -FAR), FAR)};
  }
  static KFORGE_DEVICE Result result(State state) { return ldexpf(state.mantissa, state.exponent); }
  static KFORGE_DEVICE Result step(Result last, Term term) { return last * term; }
};

// h[t] = a[t] * h[t - 1] + b[t], from h[-1] = 0. A stretch of steps is one step of the same form.
struct LinearRecurrence {
  using Result = float;
  struct Term { float a, b; };
  using State = Term;
  static KFORGE_DEVICE Term neutral() { return {1, 0}; }
  static KFORGE_DEVICE Term join(Term earlier, Term later) { return {earlier.a * later.a, step(earlier.b, later)}; }
  static KFORGE_DEVICE State lift(Term term) { return term; }
  static KFORGE_DEVICE State of(State earlier, State later) {
    const bool is_idle = earlier.b == 0 && isinf(later.a);  // zero stays zero, even if the factors' product overflows
    return {earlier.a * later.a, is_idle ? later.b : step(earlier.b, later)};
  }
  static KFORGE_DEVICE Result result(State state) { return state.b; }
  static KFORGE_DEVICE Result step(Result last, Term term) { return fmaf(term.a, last, term.b); }
};

}  // namespace kforge
