// One tile of scores: its operands in shared memory, and its elements in each lane's registers.
#pragma once

#include "kforge/attention/job.cuh"
#include "kforge/attention/mma.cuh"

namespace kforge::attention {

// The operands of a tile in shared memory. WIDTHS are those of the streamed operands, rounded up; the rest is zeros.
// The rows come first, and a `stage` says where the columns begin.
template <class Sweep, int BM, int BN, bool ALIGNED_, bool BOXED_, int... WIDTHS>
struct Operands {
  using T = typename Sweep::T;
  static constexpr bool ALIGNED = ALIGNED_, BOXED = BOXED_;
  static constexpr int64_t MOST_ROWS = (1ll << 31) - (1 << 16);  // tiles are counted in 32 bits, which divide faster
  static constexpr int ALIGNMENT = BOXED ? 1024 : 128;                // of a stage
  static_assert(sizeof...(WIDTHS) == Sweep::STREAMS, "a width for each streamed operand");

  static KFORGE_ANYWHERE constexpr int width(int n) {
    constexpr int ALL[] = {WIDTHS...};
    return ALL[n];
  }
  static KFORGE_ANYWHERE constexpr int pitches(int count) {
    constexpr int ALL[] = {SharedTile<T, 16, WIDTHS>::PITCH...};
    int total = 0;
    for (int n = 0; n < count; n++) total += ALL[n];
    return total;
  }
  static constexpr int ROW_BYTES = BM * pitches(Sweep::PRODUCTS), COLUMN_BYTES = BN * pitches(Sweep::STREAMS);

  static bool takes(const Sweep& sweep) {
    for (int n = 0; n < Sweep::STREAMS; n++)
      if (sweep.width(n) > width(n)) return false;
    const Extent extent = sweep.extent();
    const bool is_countable = greatest(extent.all_rows(), extent.column_groups * extent.columns) < MOST_ROWS;
    return is_countable && (!ALIGNED || sweep.is_aligned());
  }

  template <int N>
  static KFORGE_DEVICE auto rows(char* shared) { return SharedTile<T, BM, width(N), BOXED>{shared, BM * pitches(N)}; }
  template <int N>
  static KFORGE_DEVICE auto columns(char* shared, unsigned stage) {
    return SharedTile<T, BN, width(N), BOXED>{shared, stage + BN * pitches(N)};
  }

  template <int THREADS, class Batch>
  static KFORGE_DEVICE void load_rows(char* shared, const Sweep& sweep, const Batch& batch, Rows own) {
    for_each<Sweep::PRODUCTS>([&](auto n) {
      constexpr int N = decltype(n)::value;
      const auto start = [&](int row) { return sweep.resident(N, batch, own.clamped(row)); };
      rows<N>(shared).template load<THREADS, ALIGNED>(start, own.count, int(sweep.width(N)));
    });
  }

  template <int THREADS, class Batch>
  static KFORGE_DEVICE void load_columns(char* shared, unsigned stage, const Sweep& sweep, const Batch& batch,
                                         Position at) {
    for_each<Sweep::STREAMS>([&](auto n) {
      constexpr int N = decltype(n)::value;
      const T* first = sweep.streamed(N, batch, at);
      const auto start = [&](int column) { return first + column * sweep.pitch(N); };
      const int left = int(sweep.extent().columns) - at.column;
      columns<N>(shared, stage).template load<THREADS, ALIGNED>(start, left, int(sweep.width(N)));
    });
  }
};

// A warp has M times 16 rows, and a lane two of each 16. This is its row `i` within the tile.
template <int M>
KFORGE_DEVICE int row_of(int i) { return threadIdx.x / 32 * M * 16 + i * 8 + threadIdx.x % 32 / 4; }

// One of a lane's elements: in its row `i` and its column `j`. It is not `inside` if it lies past the last column.
struct Element {
  int i, j;
  bool inside = true;
  template <class Array>
  KFORGE_DEVICE auto& of(Array& fragments) const { return fragments[i / 2][j / 2][i % 2 * 2 + j % 2]; }
};

// Calls `f(element, row, at, column)` for each. `rows` and `columns` are the tile's own, in shared memory.
// `at` is CLAMPED to before the `end`.
template <bool CLAMPED, int M, int N, class Row, class Column, class F>
KFORGE_DEVICE void for_elements(const Row* rows, Position first, const Column* columns, int end, F f) {
  Row own_rows[M * 2] = {};
#pragma unroll
  for (int i = 0; i < M * 2 && !std::is_empty_v<Row>; i++) own_rows[i] = rows[row_of<M>(i)];
#pragma unroll
  for (int j = 0; j < N * 2; j++) {
    const int own = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, place = first.column + own;
    const Position at = {first.group, CLAMPED ? least(place, end - 1) : place};
    Column column = {};
    if constexpr (!std::is_empty_v<Column>) column = columns[own];
#pragma unroll
    for (int i = 0; i < M * 2; i++) f(Element{i, j, !CLAMPED || place < end}, own_rows[i], at, column);
  }
}

template <class Sweep, int M, int N>
struct Fragments {
  float fragments[Sweep::PRODUCTS][M][N][4];

  KFORGE_DEVICE Floats<Sweep::PRODUCTS> at(Element element) const {
    Floats<Sweep::PRODUCTS> own;
#pragma unroll
    for (int n = 0; n < Sweep::PRODUCTS; n++) own[n] = element.of(fragments[n]);
    return own;
  }
};

// Those that mma.sync computes.
template <class Sweep, int M, int N>
struct Products : Fragments<Sweep, M, N> {
  template <class Tiles>
  KFORGE_DEVICE Products(Tiles, char* shared, unsigned stage) : Fragments<Sweep, M, N>{} {
    for_each<Sweep::PRODUCTS>([&](auto n) {
      constexpr int P = decltype(n)::value;
      const unsigned first = threadIdx.x / 32 * M * 16;
      const auto columns = Tiles::template columns<P>(shared, stage);
      multiply<Sweep::IN_TF32>(this->fragments[P], Tiles::template rows<P>(shared), first, columns);
    });
  }
};

}  // namespace kforge::attention
