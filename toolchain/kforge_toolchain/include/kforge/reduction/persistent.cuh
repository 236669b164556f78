// A persistent reduction: the thread group reads its row once, and keeps it on chip through every pass. See
// reduction/thread_group.cuh for its use.
//
// Loads carry no evict_last hint, which would gain about 1% here and crowd L2 for the next kernel.
#pragma once

#include "kforge/reduction/thread_group.cuh"

namespace kforge {

// THREADS threads each take VECTORS vectors of a row of COLUMNS elements. BLOCKS blocks fit on an SM.
//
// With STAGES 0 the row is in registers. Otherwise it is in shared memory (sm_80 and later), while cp.async prefetches
// the group's next STAGES - 1 rows. Each thread reads only what it has copied itself, so no barrier is needed. With
// GRID_STRIDE a group takes many rows.
template <int COLUMNS, int THREADS, int VECTORS_, int STAGES, int BLOCKS_, bool GRID_STRIDE = false>
class PersistentReduction {
  static constexpr bool ALIGNED = COLUMNS % SPAN == 0;
  static constexpr int MAX_MISALIGNMENT = ALIGNED ? 0 : SPAN - (COLUMNS & -COLUMNS);
  // Held in registers, a per-column input is loaded once for all rows. That is vital where it is unaligned, and takes
  // eight loads per vector.
  static constexpr bool CACHES_PER_COLUMN = GRID_STRIDE && (!ALIGNED || VECTORS_ <= 2);
  using At = RowVector<int>;

 public:
  static constexpr int VECTORS = VECTORS_, BLOCKS = BLOCKS_;
  static constexpr int BLOCK = THREADS > 32 ? THREADS : RowGrid::SHARED_BLOCK, GROUPS = BLOCK / THREADS;
  static_assert(THREADS * VECTORS * SPAN >= COLUMNS + MAX_MISALIGNMENT, "the vectors must cover the row");
  static_assert(THREADS % 32 == 0 || 32 % THREADS == 0, "a group is whole warps, or divides one");
  static_assert(BLOCK <= 1024, "a group must fit in one block");
  static_assert(GRID_STRIDE || STAGES <= 1, "only a grid-stride loop has a next row to prefetch");

  static RowGrid divide(int64_t rows, int64_t, int most_blocks) {
    return RowGrid::divide(rows, COLUMNS, THREADS, BLOCK, GRID_STRIDE ? most_blocks : 0);
  }

  // `element_bytes` is summed over the tensors that `rows` is called for.
  static KFORGE_ANYWHERE int shared_bytes(int element_bytes, bool has_column_accumulators = false) {
    const int for_accumulators = has_column_accumulators && GROUPS > 1 ? GROUPS * COLUMNS * sizeof(float) : 0;
    return greatest(STAGES * VECTORS * BLOCK * SPAN * element_bytes, for_accumulators);
  }

  int64_t row;  // a group past the last row stays on a valid one, skips its passes, and still joins every barrier

  KFORGE_DEVICE explicit PersistentReduction(const RowGrid& job)
      : rows_(job.rows), thread_(GROUPS > 1 ? threadIdx.x % THREADS : threadIdx.x),
        block_row_(blockIdx.x * int64_t(GROUPS)) {
    row = is_live() ? row_ahead(0) : 0;
    column_ = thread_ * SPAN - (ALIGNED ? 0 : int(uint32_t(row) * COLUMNS % SPAN));
  }

  KFORGE_DEVICE bool is_leader() const { return thread_ == 0 && is_live(); }

  // ---- Inputs

  template <class T>
  struct Rows {
    const T* tensor;
    int offset;  // in shared memory
    Packed<T> regs[VECTORS];
  };
  template <class T>
  struct PerColumn {
    const T* values;
    Packed<T> regs[VECTORS];
  };
  template <class T>
  struct PerRow {
    const T* values;
    T prefetched;
  };

  template <class T>
  KFORGE_DEVICE Rows<T> rows(const T* tensor) {
    const int offset = shared_taken_;
    shared_taken_ += shared_bytes(sizeof(T));
    return {tensor, offset};
  }

  template <class T>
  KFORGE_DEVICE PerColumn<T> per_column(const T* values) const {
    PerColumn<T> input = {values};
    if constexpr (CACHES_PER_COLUMN) for_each_vector([&](const At& at) { input.regs[at.slot] = at.load(values); });
    return input;
  }

  template <class T>
  KFORGE_DEVICE PerRow<T> per_row(const T* values) const { return {values, values[row]}; }

  // This row's value. It prefetches the next row's, or every row would begin with a round trip to memory.
  template <class T>
  KFORGE_DEVICE auto take(PerRow<T>& input) const {
    const T value = input.prefetched;
    if (GRID_STRIDE && row_ahead(1) < rows_) input.prefetched = input.values[row_ahead(1)];
    return widen(value);
  }

  // ---- From row to row

  template <class... Ts>
  KFORGE_DEVICE void first(Rows<Ts>&... inputs) {
#pragma unroll
    for (int ahead = 0; ahead < STAGES - 1; ahead++) copy(ahead, ahead, inputs...);
    fetch(STAGES - 1, inputs...);
  }

  template <class... Ts>
  KFORGE_DEVICE bool next(Rows<Ts>&... inputs) {
    block_row_ += stride();
    if (!GRID_STRIDE || block_row_ >= rows_) return false;
    if (is_live()) row = row_ahead(0);
    const int free_stage = stage_;
    stage_ = stage_ + 1 < STAGES ? stage_ + 1 : 0;
    fetch(free_stage, inputs...);
    return true;
  }

  // ---- Work on a row

  template <class Body, class... Inputs>
  KFORGE_DEVICE void pass(const Body& body, const Inputs&... inputs) const {
    if (is_live()) for_each_vector([&](const At& at) { body(at, read(inputs, at)...); });
  }

  template <class... Ops>
  KFORGE_DEVICE void reduce(typename Ops::Value&... values) { reducer_.reduce<Ops...>(THREADS, thread_, values...); }

  template <class T, class V>
  KFORGE_DEVICE void store(T* tensor, const At& at, const Values<V>& values) const {
    if constexpr (sizeof(T) == 4) {
      if (is_warp_whole(at.slot)) return Packed<T>::of(values).store_in_pairs(address(tensor, row, at));
    }
    at.store_at(address(tensor, row, at), values);
  }

  // ---- Reductions across rows. They accumulate in registers, and each block writes one partial.

  template <class Op>
  struct ColumnAccumulator {
    float* partials;
    Values<float> values[VECTORS];
  };

  template <class Op>
  KFORGE_DEVICE ColumnAccumulator<Op> column_accumulator(const Columns& job) const {
    ColumnAccumulator<Op> acc = {static_cast<float*>(job.partials)};
#pragma unroll
    for (int i = 0; i < VECTORS * SPAN; i++) acc.values[i / SPAN][i % SPAN] = Op::identity();
    return acc;
  }

  template <class Op>
  KFORGE_DEVICE void add(ColumnAccumulator<Op>& acc, const At& at, const Values<float>& terms) const {
#pragma unroll
    for (int i = 0; i < SPAN; i++) acc.values[at.slot][i] = Op::of(acc.values[at.slot][i], terms[i]);
  }

  template <class Op>
  KFORGE_DEVICE void finish(const ColumnAccumulator<Op>& acc) const {
    if constexpr (GROUPS == 1) {
      for_each_vector([&](const At& at) { at.store_at(address(acc.partials, blockIdx.x, at), acc.values[at.slot]); });
    } else {
      float* of_groups = reinterpret_cast<float*>(shared());
      __syncthreads();  // rows, or the previous accumulator's values, may still be read there
      for_each_vector([&](const At& at) {
#pragma unroll
        for (int i = 0; i < SPAN; i++)
          if (at.has(i)) of_groups[int(threadIdx.x / THREADS) * COLUMNS + at.column + i] = acc.values[at.slot][i];
      });
      __syncthreads();
      for (int column = threadIdx.x; column < COLUMNS; column += BLOCK) {
        float total = of_groups[column];
#pragma unroll 4
        for (int group = 1; group < GROUPS; group++) total = Op::of(total, of_groups[group * COLUMNS + column]);
        acc.partials[int64_t(blockIdx.x) * COLUMNS + column] = total;
      }
    }
  }

 private:
  KFORGE_DEVICE int64_t stride() const { return gridDim.x * GROUPS; }
  KFORGE_DEVICE int64_t row_ahead(int ahead) const {
    return block_row_ + ahead * stride() + (GROUPS > 1 ? threadIdx.x / THREADS : 0);
  }
  KFORGE_DEVICE bool is_live() const { return GROUPS == 1 || row_ahead(0) < rows_; }

  // Whether each lane of this warp has a whole vector there, and shares its row with a neighbour.
  KFORGE_DEVICE bool is_warp_whole(int slot) const {
    constexpr int LANES = least(THREADS, 32);
    if (THREADS < 32 && (THREADS == 1 || block_row_ + (threadIdx.x | 31) / THREADS >= rows_)) return false;
    if ((ALIGNED || slot > 0) && (slot + 1) * THREADS * SPAN <= COLUMNS) return true;
    const int first = column_ + (slot * THREADS - thread_ % LANES) * SPAN;
    return THREADS >= 32 && first >= 0 && first + LANES * SPAN <= COLUMNS;
  }

  // The slot's offset is added last, so that it becomes an immediate and takes no registers.
  template <class T>
  KFORGE_DEVICE T* address(T* tensor, int64_t in_row, const At& at) const {
    return tensor + (in_row * COLUMNS + column_) + at.slot * THREADS * SPAN;
  }

  // Most slots are in bounds for every thread. The compiler knows which, and drops their predicates.
  template <class Visit>
  KFORGE_DEVICE void for_each_vector(const Visit& visit) const {
#pragma unroll
    for (int slot = 0; slot < VECTORS; slot++) {
      const int column = column_ + slot * THREADS * SPAN;
      const bool inside = (slot + 1) * THREADS * SPAN <= COLUMNS;
      const int first = ALIGNED || slot > 0 ? 0 : greatest(-column, 0);
      const int end = ALIGNED || inside ? SPAN : least(COLUMNS - column, SPAN);
      if (inside || column < COLUMNS) visit(At{column, first, end, slot, ALIGNED});
    }
  }

  // Loads this row, or waits for its copy and starts a later one's.
  template <class... Ts>
  KFORGE_DEVICE void fetch(int free_stage, Rows<Ts>&... inputs) const {
    if constexpr (STAGES == 0) {
      for_each_vector([&](const At& at) {
        [[maybe_unused]] const int64_t remaining = (rows_ - row) * COLUMNS - at.column;
        ((inputs.regs[at.slot] = at.load_at(address(inputs.tensor, row, at), remaining)), ...);
      });
    } else {
      copy(STAGES - 1, free_stage, inputs...);
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    }
  }

  template <class T>
  KFORGE_DEVICE Packed<T> read(const PerColumn<T>& input, const At& at) const {
    if constexpr (CACHES_PER_COLUMN) return input.regs[at.slot];
    else return at.load(input.values);
  }

  template <class T>
  KFORGE_DEVICE Packed<T> read(const Rows<T>& input, const At& at) const {
    if constexpr (STAGES == 0) {
      return input.regs[at.slot];
    } else {
      Piece<T> pieces[PIECES<T>];
#pragma unroll
      for (int piece = 0; piece < PIECES<T>; piece++) pieces[piece] = *smem_piece(input, stage_, at, piece);
      Packed<T> packed;
      memcpy(&packed, pieces, sizeof packed);
      return packed;
    }
  }

  // ---- Shared memory. A vector is stored in pieces of one access each, and a warp's pieces are contiguous.

  template <class T>
  using Piece = std::conditional_t<sizeof(T) == 1, uint2, uint4>;
  template <class T>
  static constexpr int PIECES = sizeof(Packed<T>) / sizeof(Piece<T>);

  static KFORGE_DEVICE char* shared() {
    extern __shared__ uint4 row_stages[];
    return reinterpret_cast<char*>(row_stages);
  }

  template <class T>
  static KFORGE_DEVICE Piece<T>* smem_piece(const Rows<T>& input, int stage, const At& at, int piece) {
    auto* pieces = reinterpret_cast<Piece<T>*>(shared() + input.offset) + threadIdx.x;
    return pieces + ((stage * VECTORS + at.slot) * PIECES<T> + piece) * BLOCK;
  }

  // Past the last row the commit group is empty, but still counts.
  template <class... Ts>
  KFORGE_DEVICE void copy(int ahead, int stage, const Rows<Ts>&... inputs) const {
    const int64_t wanted = row_ahead(ahead);
    if (wanted < rows_) for_each_vector([&](const At& at) { (copy_vector(inputs, wanted, stage, at), ...); });
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  template <class T>
  KFORGE_DEVICE void copy_vector(const Rows<T>& input, int64_t wanted, int stage, const At& at) const {
    constexpr int ELEMENTS = SPAN / PIECES<T>, BYTES = sizeof(Piece<T>);
#pragma unroll
    for (int piece = 0; piece < PIECES<T>; piece++) {
      // Nothing past the row's end is read, since the tensor may end there.
      if (piece > 0 && at.end <= piece * ELEMENTS) break;
      const uint32_t size = least(at.end - piece * ELEMENTS, ELEMENTS) * sizeof(T);
      const uint32_t to = uint32_t(__cvta_generic_to_shared(smem_piece(input, stage, at, piece)));
      const T* from = address(input.tensor, wanted, at) + piece * ELEMENTS;
      // Memcheck assumes that a cp.async reads all 16 bytes, so the tensor's last piece goes element by element.
      if (!ALIGNED && size < BYTES && (rows_ - wanted) * COLUMNS - at.column < (piece + 1) * ELEMENTS) {
        T* elements = reinterpret_cast<T*>(smem_piece(input, stage, at, piece));
#pragma unroll 1
        for (int i = 0; i * sizeof(T) < size; i++) elements[i] = from[i];
        continue;
      }
      // Wider vectors go through L1, where the second piece hits the sector that the first one fetched.
      if constexpr (sizeof(T) == 2)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
      else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(size), "n"(BYTES)
                     : "memory");
    }
  }

  const int64_t rows_;
  const int thread_;
  int64_t block_row_;  // the row of the block's first group
  int column_, stage_ = 0, shared_taken_ = 0;
  GroupReducer reducer_;
};

}  // namespace kforge
