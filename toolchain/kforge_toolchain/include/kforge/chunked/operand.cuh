// A GEMM's operand within a loop over chunks, whose rows may lie further apart than they are long.
#pragma once

#include "kforge/chunked/chunk.cuh"
#include "kforge/product.cuh"

namespace kforge {

// It turns into what each GEMM takes for one `Strided` matrix: anything that is made of a pointer and a pitch.
template <class T>
struct RowsAt {
  const T* first;
  int64_t pitch;

  template <class Operand, class = std::enable_if_t<std::is_class_v<Operand>>>
  operator Operand() const { return {first, pitch}; }
};

template <class T>
RowsAt<T> rows_at(const T* first, int64_t pitch) { return {first, pitch}; }

}  // namespace kforge
