// Atomics. Threads never run at the same moment, so a plain update is atomic.
#pragma once

namespace kfemu {

// An integer atomic that changes nothing is how a lock or a flag is polled.
template <class T, class Change>
T atomic(T* address, Change change) {
  const T old = *address;
  *address = change(old);
  bool unchanged = false;
  if constexpr (std::is_integral_v<T>) unchanged = *address == old;
  unchanged ? poll(address) : poll_seldom(address);
  return old;
}

}  // namespace kfemu

#define KFEMU_ATOMIC_IN(name, T, ...)                                       \
  inline T name(T* address, T value) {                                      \
    return kfemu::atomic(address, [&](T old) -> T { return __VA_ARGS__; }); \
  }
#define KFEMU_ATOMIC(name, T, ...)              \
  KFEMU_ATOMIC_IN(name, T, __VA_ARGS__)         \
  KFEMU_ATOMIC_IN(name##_block, T, __VA_ARGS__) \
  KFEMU_ATOMIC_IN(name##_system, T, __VA_ARGS__)

#define KFEMU_CAS_IN(name, T)                                                            \
  inline T name(T* address, T expected, T value) {                                       \
    return kfemu::atomic(address, [&](T old) { return old == expected ? value : old; }); \
  }

#define KFEMU_INTEGER_ATOMICS(T)              \
  KFEMU_ATOMIC(atomicAdd, T, old + value)     \
  KFEMU_ATOMIC(atomicSub, T, old - value)     \
  KFEMU_ATOMIC(atomicExch, T, value)          \
  KFEMU_ATOMIC(atomicMin, T, min(old, value)) \
  KFEMU_ATOMIC(atomicMax, T, max(old, value)) \
  KFEMU_ATOMIC(atomicAnd, T, old& value)      \
  KFEMU_ATOMIC(atomicOr, T, old | value)      \
  KFEMU_ATOMIC(atomicXor, T, old ^ value)     \
  KFEMU_CAS_IN(atomicCAS, T)                  \
  KFEMU_CAS_IN(atomicCAS_block, T)            \
  KFEMU_CAS_IN(atomicCAS_system, T)

KFEMU_INTEGER_ATOMICS(int)
KFEMU_INTEGER_ATOMICS(unsigned)
KFEMU_INTEGER_ATOMICS(unsigned long long)
KFEMU_ATOMIC(atomicMin, long long, min(old, value))
KFEMU_ATOMIC(atomicMax, long long, max(old, value))
KFEMU_ATOMIC(atomicAnd, long long, old& value)
KFEMU_ATOMIC(atomicOr, long long, old | value)
KFEMU_ATOMIC(atomicXor, long long, old ^ value)
KFEMU_CAS_IN(atomicCAS, unsigned short)
KFEMU_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
KFEMU_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)

KFEMU_ATOMIC(atomicExch, float, value)
KFEMU_ATOMIC(atomicAdd, float, __fadd_rn(old, value))
KFEMU_ATOMIC(atomicAdd, double, __dadd_rn(old, value))
KFEMU_ATOMIC(atomicAdd, float2, {old.x + value.x, old.y + value.y})
KFEMU_ATOMIC(atomicAdd, float4, {old.x + value.x, old.y + value.y, old.z + value.z, old.w + value.w})
KFEMU_ATOMIC_IN(atomicAdd, __half, old + value)
KFEMU_ATOMIC_IN(atomicAdd, __half2, old + value)
KFEMU_ATOMIC_IN(atomicAdd, __nv_bfloat16, old + value)
KFEMU_ATOMIC_IN(atomicAdd, __nv_bfloat162, old + value)
