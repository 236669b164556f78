// A loop over chunks of rows, for a matrix that is never whole in memory, such as a language model's logits. The host
// runs each kernel of the loop once for each chunk:
//
//   for (p.chunk = Chunk::from(0, rows, most); p.chunk.rows; p.chunk = p.chunk.next()) ...
//
// The chunk's rows lie `chunk_pitch` apart, so every one is aligned for TMA and for vectors, whatever its length.
#pragma once

#include "kforge/columns.cuh"

namespace kforge {

// With these, the chunk's rows still lack a factor each, which their readers apply; see exponentials.cuh.
struct Factors {
  float* scales;
  __nv_bfloat16* scaled;  // the rows of the operand that a GEMM multiplies them by, times the factors
  int* redo;
};

struct Chunk {
  int64_t first, rows, all_rows;
  Factors factors;

  static Chunk from(int64_t first, int64_t all_rows, int64_t most) {
    return {first, least(all_rows - first, most), all_rows};
  }
  Chunk next() const { return from(first + rows, all_rows, rows); }

  // Its first row in a whole matrix. While the workspace is only counted, there is no matrix.
  template <class T>
  KFORGE_ANYWHERE T* within(T* matrix, int64_t columns) const { return matrix ? matrix + first * columns : nullptr; }

  // The same, for a GEMM that adds up the products of the chunk's rows and the matrix's.
  template <class T>
  const T* scaled(const T* matrix, int64_t columns) const {
    return factors.scaled ? reinterpret_cast<const T*>(factors.scaled) : within(matrix, columns);
  }

  KFORGE_DEVICE float scale(int64_t row) const { return factors.scales ? factors.scales[row] : 1; }
  template <class T>
  KFORGE_DEVICE Values<float> scaled(const Packed<T>& vector, int64_t row) const {
    Values<float> values;
#pragma unroll
    for (int i = 0; i < SPAN; i++) values[i] = vector[i] * scale(row);
    return values;
  }

  // Whether the row kernel has nothing left to do.
  KFORGE_DEVICE bool is_factored() const { return factors.redo && !*factors.redo; }
};

KFORGE_ANYWHERE constexpr int64_t chunk_pitch(int64_t columns) { return ceil_div(columns, 64) * 64; }

// An epilogue that stores the totals as they are, in a chunk. Its rows have room for a whole last vector.
template <class T>
struct StoreRows {
  T* first;
  int64_t pitch;

  struct Inputs {};
  template <class At>
  KFORGE_DEVICE Inputs load(const At&) const { return {}; }
  template <class At>
  KFORGE_DEVICE void apply(const At& at, const Values<float>& total, const Inputs&) const {
    if constexpr (std::is_base_of_v<Span, At>) at.as_whole().store(first + at.row * pitch, total);
    else at.store_result(0, first + at.row * pitch, total);
  }
};

// The same for a GEMM that reads the chunk's rows, and keeps them apart.
template <class T>
struct StoreScaledRows {
  T* first;
  int64_t pitch;
  const Chunk& chunk;

  struct Inputs { float scale; };
  template <class At>
  KFORGE_DEVICE Inputs load(const At& at) const { return {chunk.scale(at.row)}; }
  template <class At>
  KFORGE_DEVICE void apply(const At& at, Values<float> total, const Inputs& in) const {
#pragma unroll
    for (int i = 0; i < SPAN; i++) total[i] *= in.scale;
    at.store_result(0, first + at.row * pitch, total);
  }
};

// An epilogue that adds the totals to those of the earlier chunks. Chunks come in order, so sums repeat bit for bit.
struct AddToEarlier {
  float* sums;
  int64_t columns;
  bool has_earlier;

  struct Inputs { Packed<float> earlier; };
  template <class At>
  KFORGE_DEVICE Inputs load(const At& at) const {
    return {has_earlier ? at.load(sums + at.row * columns) : Packed<float>{}};
  }
  template <class At>
  KFORGE_DEVICE void apply(const At& at, Values<float> total, const Inputs& in) const {
#pragma unroll
    for (int i = 0; i < SPAN; i++) total[i] += in.earlier[i];
    at.store(sums + at.row * columns, total);
  }
};

}  // namespace kforge
