// The thread group of a row kernel within a loop over chunks; see reduction/thread_group.cuh for its use. A block takes
// one long row, and keeps as much of it in shared memory as it has room for. Only the rest is read again by each pass.
//
// A thread reads and stores the same vectors in every pass. So it needs no barrier for its share of shared memory, and
// the last pass may store over the row that it reads.
#pragma once

#include "kforge/arch/sm80.cuh"
#include "kforge/chunked/chunk.cuh"
#include "kforge/reduction/online_softmax.cuh"
#include "kforge/reduction/thread_group.cuh"

namespace kforge {

// BLOCKS_ blocks fit on an SM, each with KEPT_BYTES of its row. With ANY_LENGTH, short rows get smaller groups, which
// share a block.
template <int BLOCK_, int BLOCKS_, int KEPT_BYTES, bool ANY_LENGTH = false>
class ChunkReduction {
  using At = RowVector<int64_t>;
  static constexpr int BATCH = 2;  // loads in flight, of the vectors that are not kept

 public:
  static constexpr int BLOCK = BLOCK_, BLOCKS = BLOCKS_;
  static_assert((BLOCK & (BLOCK - 1)) == 0 && BLOCK >= 32, "a group's size halves from BLOCK down");

  static RowGrid divide(int64_t rows, int64_t columns, int) {
    int size = BLOCK;
    while (ANY_LENGTH && size > 1 && size * BATCH * SPAN > columns) size /= 2;
    return RowGrid::divide(rows, columns, size, greatest(size, least(BLOCK, RowGrid::SHARED_BLOCK)), 0);
  }
  static constexpr int shared_bytes(int) { return KEPT_BYTES; }

  int64_t row;  // among all rows, and not only the chunk's

  // A group past the last row stays on that one, has no vectors, and still joins every barrier.
  KFORGE_DEVICE explicit ChunkReduction(const RowGrid& job)
      : columns_(job.columns), size_(ANY_LENGTH ? job.group_size : BLOCK), groups_(ANY_LENGTH ? job.threads / size_ : 1),
        group_(ANY_LENGTH ? threadIdx.x / size_ : 0), thread_(threadIdx.x - group_ * size_) {
    const int64_t own = int64_t(blockIdx.x) * groups_ + group_;
    live_ = !ANY_LENGTH || own < job.rows;
    in_chunk_ = live_ ? own : job.rows - 1;
    whole_ = live_ ? int(columns_ / SPAN) : 0;
  }

  KFORGE_DEVICE bool is_leader() const { return thread_ == 0 && live_; }

  // Where its row begins in a chunk.
  KFORGE_DEVICE int64_t start() const { return in_chunk_ * chunk_pitch(columns_); }

  // ---- Inputs

  template <class T>
  struct Kept { const T* row; };
  template <class T>
  struct Rows { const T* row; };
  template <class T>
  struct PerColumn { const T* values; };

  // Comes first, and once. All of its loads are in flight together.
  template <class T>
  KFORGE_DEVICE Kept<T> keep(const T* matrix, const Chunk& chunk) {
    row = chunk.first + in_chunk_;
    kept_ = least<int>(whole_, room<T>());
#pragma unroll 4
    for (int vector = thread_; vector < kept_; vector += size_) {
      const auto* from = reinterpret_cast<const char*>(matrix + start() + vector * SPAN);
#pragma unroll
      for (int byte = 0; byte < int(sizeof(Packed<T>)); byte += 16)
        cp_async<16>(reinterpret_cast<char*>(slots<T>() + vector) + byte, from + byte, true);
    }
    cp_async_commit();
    return {matrix + start()};
  }

  template <class T>
  KFORGE_DEVICE Rows<T> rows(const T* tensor) const { return {tensor + row * columns_}; }
  template <class T>
  KFORGE_DEVICE PerColumn<T> per_column(const T* values) const { return {values}; }
  template <class T>
  KFORGE_DEVICE const T* per_row(const T* values) const { return values; }
  template <class T>
  KFORGE_DEVICE auto take(const T* values) const { return widen(values[row]); }

  template <class... Inputs>
  KFORGE_DEVICE void first(const Inputs&...) const {}
  template <class... Inputs>
  KFORGE_DEVICE bool next(const Inputs&...) const { return false; }

  // ---- Work on the row

  // What is not kept comes first: in the first pass the rest lands meanwhile, and in a later one it is still in L2.
  template <class Body, class... Inputs>
  KFORGE_DEVICE void pass(const Body& body, const Inputs&... inputs) const {
    int vector = kept_ + thread_;
#pragma unroll 1
    for (; vector + (BATCH - 1) * size_ < whole_; vector += BATCH * size_)
      run_batch(body, vector, load_batch(inputs, vector)...);
#pragma unroll 1
    for (; vector < whole_; vector += size_) body(interior(vector), read(inputs, interior(vector))...);
    if (thread_ == size_ - 1 && live_ && columns_ % SPAN) {
      const At at = {int64_t(whole_) * SPAN, 0, int(columns_ % SPAN), 0, false};
      body(at, read_last(inputs, at)...);
    }

    cp_async_wait<0>();
#pragma unroll 2
    for (vector = thread_; vector < kept_; vector += size_) body(interior(vector), read_kept(inputs, vector)...);
  }

  // It is a barrier too, so an element that all threads have read before it may be stored over after it.
  template <class... Ops>
  KFORGE_DEVICE void reduce(typename Ops::Value&... values) {
    __syncwarp();
    reducer_.reduce<Ops...>(size_, thread_, values...);
  }

  // To a chunk, whose rows have room for a whole last vector.
  template <class T, class V>
  KFORGE_DEVICE void store(T* matrix, const At& at, const Values<V>& values) const {
    Packed<T>::of(values).store_aligned(matrix + start() + at.column);
  }

 private:
  template <class T>
  KFORGE_DEVICE int room() const { return int(KEPT_BYTES / sizeof(Packed<T>)) / groups_; }

  template <class T>
  KFORGE_DEVICE Packed<T>* slots() const {
    extern __shared__ __align__(16) unsigned char chunk_shared[];
    return reinterpret_cast<Packed<T>*>(chunk_shared) + group_ * room<T>();
  }

  KFORGE_DEVICE At interior(int vector) const { return {int64_t(vector) * SPAN, 0, SPAN, 0, columns_ % SPAN == 0}; }

  template <class T>
  KFORGE_DEVICE Packed<T> read(const Kept<T>& input, const At& at) const { return load_vector(input.row + at.column); }
  template <class T>
  KFORGE_DEVICE Packed<T> read(const Rows<T>& input, const At& at) const { return at.load(input.row); }
  template <class T>
  KFORGE_DEVICE Packed<T> read(const PerColumn<T>& input, const At& at) const {
    return load_vector(input.values + at.column);
  }

  template <class Input>
  KFORGE_DEVICE auto read_kept(const Input& input, int vector) const { return read(input, interior(vector)); }
  template <class T>
  KFORGE_DEVICE Packed<T> read_kept(const Kept<T>&, int vector) const { return slots<T>()[vector]; }

  template <class Input>
  KFORGE_DEVICE auto read_last(const Input& input, const At& at) const { return at.load(input.row, 1); }
  template <class T>
  KFORGE_DEVICE Packed<T> read_last(const PerColumn<T>& input, const At& at) const { return at.load(input.values, 1); }

  // A batch is loaded before any of it is stored, since the compiler moves no load past a store that may alias it.
  template <class Vector>
  struct Batch { Vector vectors[BATCH]; };

  template <class Input>
  KFORGE_DEVICE auto load_batch(const Input& input, int vector) const {
    Batch<decltype(read(input, interior(vector)))> batch;
#pragma unroll
    for (int j = 0; j < BATCH; j++) batch.vectors[j] = read(input, interior(vector + j * size_));
    return batch;
  }

  template <class Body, class... Loaded>
  KFORGE_DEVICE void run_batch(const Body& body, int vector, const Loaded&... loaded) const {
#pragma unroll
    for (int j = 0; j < BATCH; j++) body(interior(vector + j * size_), loaded.vectors[j]...);
  }

  const int64_t columns_;
  const int size_, groups_, group_, thread_;
  int64_t in_chunk_;
  int whole_, kept_ = 0;  // vectors
  bool live_;
  GroupReducer reducer_;
};

}  // namespace kforge
