// What translated inline PTX calls. Every register is 64 raw bits, and each instruction says how to read them.
#pragma once

namespace kfemu {

using Bits = uint64_t;

template <class T>
Bits bits(const T& value) {
  if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return Bits(value);
  } else if constexpr (std::is_array_v<T>) {
    return uintptr_t(value);
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<uint32_t>(const_cast<const std::remove_cv_t<T>&>(value));
  } else {
    static_assert(sizeof(T) <= sizeof(Bits));
    Bits raw = 0;
    memcpy(&raw, (const void*)&value, sizeof value);
    return raw;
  }
}

template <class T>
T as(Bits raw) {
  T value;
  memcpy(static_cast<void*>(&value), &raw, sizeof value);
  return value;
}

template <class T>
void assign(T& variable, Bits raw) {
  memcpy((void*)&variable, &raw, sizeof variable);
}

inline char* global_at(Bits address) { return reinterpret_cast<char*>(address); }
inline char* shared_at(Bits address) { return from_shared_address(address); }

inline char* aligned(char* address, size_t bytes) {
  if (uintptr_t(address) % bytes) misaligned(address, bytes);
  return address;
}

// Integers are widened by their sign, as a load into a wider register does.
template <class T>
Bits load(const char* from) {
  T value;
  memcpy(static_cast<void*>(&value), from, sizeof value);
  return bits(value);
}

template <class T>
void store(char* to, Bits raw) {
  memcpy(to, &raw, sizeof(T));
}

template <class T>
T relu(T x) {
  return float(x) < 0 ? T(0.f) : x;
}

// Applies a function of floats to one 16-bit value in each operand, or to each of two.
template <class Half, int COUNT, class Function, class... Operands>
Bits on_halves(Function function, Operands... operands) {
  Bits result = 0;
  for (int i = 0; i < COUNT; i++)
    result |= bits(Half(function(double(float(as<Half>(operands >> 16 * i)))...))) << 16 * i;
  return result;
}

inline Bits lookup_bits(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; row++)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

struct Tf32 {};

template <class T>
constexpr int PACK = std::is_same_v<T, float> || std::is_same_v<T, Tf32> ? 1 : 2;

// Unrolled, as this is the inner loop of every tensor-core kernel.
template <class T, size_t COUNT>
void unpack(const Bits (&registers)[COUNT], float* values) {
#pragma GCC unroll 8
  for (size_t i = 0; i < COUNT * PACK<T>; i++) {
    const uint32_t part = uint32_t(registers[i / PACK<T>]) >> (i % PACK<T> ? 16 : 0);
    if constexpr (std::is_same_v<T, Tf32>) values[i] = truncate_tf32(bit_cast<float>(part));
    else if constexpr (std::is_same_v<T, __nv_bfloat16>) values[i] = bit_cast<float>(part << 16);
    else values[i] = as<T>(part);
  }
}

// mma.sync.m16n8k*. The result replaces `c`.
template <class In, class Sum, int K, size_t A, size_t B, size_t C>
void mma_sync(const Bits (&a)[A], const Bits (&b)[B], Bits (&c)[C]) {
  static_assert(A * PACK<In> == K / 2 && B * PACK<In> == K / 4 && C * PACK<Sum> == 4);
  float left[K / 2], right[K / 4], sums[4];
  unpack<In>(a, left), unpack<In>(b, right), unpack<Sum>(c, sums);
  mma({16, 8, K, PACK<In>}, left, right, sums);
#pragma GCC unroll 4
  for (size_t i = 0; i < C; i++) {
    if constexpr (PACK<Sum> == 1) c[i] = bit_cast<uint32_t>(sums[i]);
    else c[i] = bit_cast<uint32_t>(__floats2half2_rn(sums[2 * i], sums[2 * i + 1]));
  }
}

}  // namespace kfemu
