// A vector whose elements need not be neighbours, so that each access of a warp covers whole sectors. L2 takes far
// longer over two stores of half a sector than over one of all of it.
#pragma once

#include "kforge/span.cuh"

namespace kforge {

// `lanes` neighbouring threads share a run of as many vectors. If it is not `aligned`, they take its elements in turns.
// Otherwise with HALVED, which suits floats, they take half vectors in turns. It is used as a Span is.
template <bool HALVED>
struct Spread {
  static constexpr int HALF = SPAN / 2;
  int64_t row, column;
  int lanes, count;  // `count` is of its elements
  bool aligned;      // rows are a multiple of SPAN long
  bool live;         // if not, it repeats a valid vector, so that no branch lies between the loads

  // The run begins at the column `first`, and has up to `width` vectors, which is a power of two.
  static KFORGE_DEVICE Spread at(int64_t row, int64_t first, int lane, int width, int64_t columns, bool aligned,
                                 bool live) {
    const int64_t column = first + (aligned ? lane * SPAN : lane);
    if (column >= columns) return {row, 0, 1, 1, aligned, false};
    const int left = int(least<int64_t>(columns - first, width * SPAN));
    if (!aligned) return {row, column, width, (left - lane + width - 1) >> (__ffs(width) - 1), false, live};
    return {row, HALVED ? first + lane * HALF : column, left / SPAN, SPAN, true, live};
  }

  KFORGE_DEVICE bool is_in_row(int i) const { return aligned || i < count; }
  KFORGE_DEVICE bool has(int i) const { return live && is_in_row(i); }
  KFORGE_DEVICE int64_t index(int i) const { return column + offset(aligned ? i : least(i, count - 1)); }

  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start) const {
    if (!aligned) return load(row_start, 1);
    if (!HALVED) return Span{row, column}.as_whole().load(row_start);
    const Half<T> halves[] = {*half(row_start, 0), *half(row_start, HALF)};
    Packed<T> packed;
    memcpy(&packed, halves, sizeof packed);
    return packed;
  }

  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start, int64_t stride) const {
    const auto* first = reinterpret_cast<const typename Packed<T>::Bits*>(row_start) + column * stride;
    Packed<T> packed = {};
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (is_in_row(i)) packed.add_bits(i, first[offset(i) * stride]);
    return packed;
  }

  template <class T, class V>
  KFORGE_DEVICE void store(T* row_start, const Values<V>& values) const {
    const Packed<T> packed = Packed<T>::of(values);
    if (!aligned) {
      auto* first = reinterpret_cast<typename Packed<T>::Bits*>(row_start) + column;
#pragma unroll
      for (int i = 0; i < SPAN; i++)
        if (has(i)) first[offset(i)] = packed.bits(i);
    } else if constexpr (!HALVED || sizeof(T) == 4) {
      if (live) packed.store_aligned(row_start + column, offset(HALF));
    } else if (live) {
      Half<T> halves[2];
      memcpy(halves, &packed, sizeof packed);
      *half(row_start, 0) = halves[0], *half(row_start, HALF) = halves[1];
    }
  }

 private:
  template <class T>
  struct alignas(sizeof(T) < 4 ? sizeof(T) * HALF : 16) Half { uint32_t words[sizeof(T) * HALF / 4]; };

  KFORGE_DEVICE int offset(int i) const { return !aligned ? i * lanes : HALVED ? i / HALF * HALF * lanes + i % HALF : i; }

  template <class T>
  KFORGE_DEVICE Half<T>* half(const T* row_start, int i) const {
    return reinterpret_cast<Half<T>*>(const_cast<T*>(row_start) + column + offset(i));
  }
};

// It stands in for an aligned vector, and only brings to L2 what that would load.
template <bool HALVED>
struct Prefetched : Spread<HALVED> {
  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start, int64_t stride = 1) const {
    const int own = threadIdx.x % 2 * this->HALF;  // its neighbour's is in the other half's sector
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row_start + this->index(own) * stride));
    return {};
  }
};

}  // namespace kforge
