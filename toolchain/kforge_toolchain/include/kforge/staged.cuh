// WgmmaGemm's TMA-store epilogue schedule (see direct.cuh), for large results. The epilogue runs on the accumulators in
// their own layout, and writes its 16-bit results to shared memory. TMA stores them during the next tile's mainloop.
// One 16-bit input of the result's shape, the source, can arrive there by TMA too: a mask or a residual, say.
//
// The epilogue's `load` and `apply` must be templates, as they are given a FragmentSpan. There is no split-K, and the
// result's rows must be a multiple of 8 long.
#pragma once

#include "kforge/direct.cuh"

namespace kforge {

// Stands in for a Span. Its eight elements are those that a lane's accumulators hold of one row: four pairs, eight
// columns apart. All lanes of a warp must call `load_source` and `store_result` together.
struct FragmentSpan {
  int64_t row, column;  // the row is clamped, so that it can be read
  int count, pairs;     // elements in bounds; pairs whose columns are in bounds
  unsigned char* smem;
  int result_bytes;  // the stride between results in shared memory
  bool has_source;   // in shared memory

  KFORGE_DEVICE int64_t index(int i) const { return i / 2 < pairs ? column + i / 2 * 8 + i % 2 : 0; }

  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start) const {
    if constexpr (sizeof(T) == 2) {
      Packed<T> packed = {};
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (j < pairs) packed.words.at[j] = reinterpret_cast<const uint32_t*>(row_start + column)[4 * j];
      return packed;
    } else {
      return load(row_start, 1);
    }
  }

  template <class T>
  KFORGE_DEVICE Packed<T> load(const T* row_start, int64_t stride) const {
    const auto* first = reinterpret_cast<const typename Packed<T>::Bits*>(row_start) + column * stride;
    Packed<T> packed = {};
#pragma unroll
    for (int i = 0; i < SPAN; i++)
      if (i / 2 < pairs) packed.add_bits(i, first[(i / 2 * 8 + i % 2) * stride]);
    return packed;
  }

  template <class T, class V>
  KFORGE_DEVICE void store(T* row_start, const Values<V>& values) const {
    struct alignas(2 * sizeof(T)) Pair { typename Packed<T>::Bits low, high; };
    const Packed<T> packed = Packed<T>::of(values);
#pragma unroll
    for (int i = 0; i < SPAN; i += 2)
      if (i < count) reinterpret_cast<Pair*>(row_start + column)[2 * i] = {packed.bits(i), packed.bits(i + 1)};
  }

  template <class T>
  KFORGE_DEVICE Packed<T> load_source(const T* row_start) const {
    if (!has_source) return load(row_start);
    Packed<T> packed;
    ldmatrix<false>(packed.words.at, smem);
    return packed;
  }

  template <class T, class V>
  KFORGE_DEVICE void store_result(int result, T*, const Values<V>& values) const {
    stmatrix(smem + result * result_bytes, Packed<T>::of(values).words.at);
  }
};

// Reductions of the values that the epilogue's `apply` returns. The Product holds their partials.
enum Sums { NO_SUMS, ROW_SUMS, COLUMN_SUMS, BOTH_SUMS };

// Shared memory holds COLUMNS of a tile's columns, for each of RESULTS tensors. With fewer than BN, a warp waits for
// its first stores before it computes the last. A SOURCE needs all BN.
template <int COLUMNS, int RESULTS = 1, bool SOURCE = false, Sums SUMS = NO_SUMS>
struct Staged {
  template <int BM, int BN>
  struct ForTile {
    // Each warp stores its own 16 rows, so no barrier between warps is needed.
    static constexpr int WIDTH = BN % BOX || COLUMNS % BOX ? 32 : BOX;
    static constexpr int BOXES = BN / WIDTH, SLOTS = COLUMNS / WIDTH, GROUPS = WIDTH / 32;
    static_assert(BN % 32 == 0 && COLUMNS % WIDTH == 0 && SLOTS >= 1, "a slot is a TMA box of 32 or 64 columns");
    static_assert(RESULTS >= 1 && RESULTS <= 3, "Staging names up to three results");
    static_assert(!SOURCE || COLUMNS == BN, "the source arrives whole, before the epilogue begins");
    static constexpr bool PERSISTENT = true, SPLIT_K = false;
    static constexpr int REUSED_STAGE_BYTES = 0;

    // Slots follow the stages, and so are aligned to 1024 bytes as the swizzle needs. alignas(1024) would pad the
    // barriers too.
    struct alignas(16) Slot { unsigned char bytes[16 * WIDTH * 2]; };
    struct Arguments { CUtensorMap maps[RESULTS + SOURCE]; };
    struct Shared {
      Slot slots[BM / 16][SLOTS][RESULTS];  // the first result overwrites the source
      Mbarrier source_full[BM / 16];
    };

    static Arguments arguments(Queue& queue, Product& job, const Staging& staging) {
      if (SUMS & ROW_SUMS) job.row_sums = queue.take<float>(job.column_tiles * job.rows);
      if (SUMS & COLUMN_SUMS) job.column_sums = queue.take<float>(ceil_div(job.rows, 16) * job.columns);
      Arguments made;
      for (int n = 0; n < RESULTS + SOURCE && queue.live(); n++) {
        const void* matrix = n < RESULTS ? staging.results[n] : staging.source;
        const int64_t pitch = n < RESULTS && staging.pitches[n] ? staging.pitches[n] : job.columns;
        made.maps[n] = make_tensor_map(matrix, job.rows, job.columns, pitch, 16, WIDTH);
      }
      return made;
    }

    static KFORGE_DEVICE void init(const Arguments& args, Shared& shared, const Product&) {
#pragma unroll
      for (const CUtensorMap& map : args.maps) prefetch_tensor_map(map);
#pragma unroll
      for (int each = 0; SOURCE && each < BM / 16; each++) shared.source_full[each].init(1);
    }
    static KFORGE_DEVICE void producer_tail(const Product&) {}

    // The warps load the source in successive steps: all at once, it would delay the operand loads queued behind it.
    template <class Epilogue>
    KFORGE_DEVICE void before_step(int step, const Product& job, const Tile& tile, const Epilogue& epilogue) {
      if (step == prefetch_step(tile)) prefetch_inputs<BN, !SOURCE>(job, tile, warp, epilogue);
      if (step == greatest(least(tile.first + 2, tile.last - 1), tile.last - 3 - BM / 16 + warp)) load_source(tile);
    }

    template <class Epilogue>
    KFORGE_DEVICE void prefetch(const Product& job, const Tile& tile, const Epilogue& epilogue) {
      prefetch_inputs<BN, true>(job, tile, warp, epilogue);
    }

    KFORGE_DEVICE void load_source(const Tile& tile) {
      if constexpr (SOURCE) {
        if (elect_one()) {
          tma_store_wait<0>();
          shared.source_full[warp].arrive_expect_tx(BOXES * sizeof(Slot));
#pragma unroll
          for (int box = 0; box < BOXES; box++)
            tma_load(&shared.slots[warp][box][0], args.maps[RESULTS], int(tile.row) + warp * 16,
                     int(tile.column) + box * WIDTH, shared.source_full[warp]);
        }
        __syncwarp();
      }
    }

    template <class Epilogue, int COUNT>
    KFORGE_DEVICE void run(const float (&acc)[COUNT], const Product& job, const Tile& tile,
                           const Epilogue& epilogue, void*) {
      if constexpr (PARTNER<Epilogue> > 0) {
        Tile same = tile;
        same.column = unsigned(tile.column) / BN * BN;  // the compiler then knows each vector's place in its head
        run_sides(with_partners<PARTNER<Epilogue>, BN>(acc).both, job, same, epilogue);
      } else {
        run_sides(acc, job, tile, epilogue);
      }
    }

    template <class Epilogue, int COUNT>
    KFORGE_DEVICE void run_sides(const float (&acc)[COUNT], const Product& job, const Tile& tile,
                                 const Epilogue& epilogue) {
      constexpr bool DUAL = COUNT == BN;
      static_assert(DUAL ? SUMS == NO_SUMS : COUNT == BN / 2, "a dual GEMM takes no row or column sums");
      if constexpr (REDUCES_ROWS<Epilogue>)
        epilogue.template reduce_rows<16, BN>(acc, job, tile.row + warp * 16, tile.column);
      const int lane = threadIdx.x % 32, top = int(tile.row) + warp * 16, remaining = int(job.columns - tile.column);
      const auto fragment = [&](int box, int group, int half) {
        const int row = top + half * 8 + lane / 4, column = box * WIDTH + group * 32;
        const int pairs = least(remaining - column, 32) >> 3;
        const uint32_t offset = swizzle<WIDTH>(((half * 8 + lane % 8) * WIDTH + group * 32 + lane / 8 * 8) * 2);
        return FragmentSpan{least(row, int(job.rows) - 1), tile.column + column + lane % 4 * 2,
                            row < job.rows ? 2 * greatest(pairs, 0) : 0, pairs,
                        shared.slots[warp][slot(box)][0].bytes + offset, sizeof(Slot), SOURCE};
      };
      typename Epilogue::Inputs inputs[2][GROUPS][2];
      const auto load = [&](int box) {
#pragma unroll
        for (int n = 0; n < 2 * GROUPS; n++) inputs[box % 2][n / 2][n % 2] = epilogue.load(fragment(box, n / 2, n % 2));
      };

      if constexpr (SOURCE) shared.source_full[warp].wait(parity), parity ^= 1;
      float row_sums[2] = {};
      load(0);
#pragma unroll
      for (int box = 0; box < BOXES; box++) {
        if (box + 1 < BOXES) load(box + 1);  // in flight while this box is computed
        // Wait until the slot's last store has read it
        if constexpr (!SOURCE) {
          tma_store_wait<SLOTS - 1>();
          __syncwarp();
        }
        // Run the epilogue, into the slot
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
          Values<float> column_sums = {};
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const int first = (box * GROUPS + group) * 16 + half * 2;
            const Values<float> total = row_of(acc + first);
            const FragmentSpan at = fragment(box, group, half);
            if constexpr (DUAL) {
              epilogue.apply(at, total, row_of(acc + BN / 2 + first), inputs[box % 2][group][half]);
            } else if constexpr (SUMS == NO_SUMS) {
              epilogue.apply(at, total, inputs[box % 2][group][half]);
            } else {
              const Values<float> terms = epilogue.apply(at, total, inputs[box % 2][group][half]);
#pragma unroll
              for (int i = 0; i < SPAN; i++)
                if (i < at.count) row_sums[half] += terms[i], column_sums[i] += terms[i];
            }
          }
          if constexpr (SUMS & COLUMN_SUMS) store_column_sums(job, top, fragment(box, group, 0), column_sums);
        }
        // Store the slot by TMA
        fence_proxy_async();
        __syncwarp();
        if (elect_one()) {
#pragma unroll
          for (int n = 0; n < RESULTS; n++)
            tma_store(&shared.slots[warp][slot(box)][n], args.maps[n], top, int(tile.column) + box * WIDTH);
          tma_store_commit();
        }
      }
      first_slot = slot(BOXES);
      if constexpr (SUMS & ROW_SUMS) store_row_sums(job, top, tile.column / BN, row_sums);
    }

    // The stores must finish reading before the block exits and frees its shared memory.
    KFORGE_DEVICE void consumer_tail() { tma_store_wait<0>(); }

    KFORGE_DEVICE int slot(int box) const { return BOXES % SLOTS ? (first_slot + box) % SLOTS : box % SLOTS; }

    // A lane's elements of one row of four m16n8 accumulators.
    static KFORGE_DEVICE Values<float> row_of(const float* acc) {
      Values<float> row;
#pragma unroll
      for (int i = 0; i < SPAN; i++) row[i] = acc[i / 2 * 4 + i % 2];
      return row;
    }

    // Eight lanes hold the same columns. In each round of the butterfly a lane sends half of its sums, and ends with
    // one.
    static KFORGE_DEVICE void store_column_sums(const Product& job, int top, const FragmentSpan& at,
                                                Values<float> sums) {
#pragma unroll
      for (int half = SPAN / 2; half > 0; half /= 2) {
        const bool upper = threadIdx.x & half * 4;
#pragma unroll
        for (int i = 0; i < half; i++)
          sums[i] = (upper ? sums[i + half] : sums[i]) +
                    __shfl_xor_sync(0xffffffffu, upper ? sums[i] : sums[i + half], half * 4);
      }
      const int i = threadIdx.x % 32 / 4;
      if (top < job.rows && i / 2 < at.pairs) job.column_sums[top / 16 * job.columns + at.index(i)] = sums[0];
    }

    // Four lanes hold the same rows.
    static KFORGE_DEVICE void store_row_sums(const Product& job, int top, int64_t partial, const float (&sums)[2]) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float sum = sums[half] + __shfl_xor_sync(0xffffffffu, sums[half], 1);
        sum += __shfl_xor_sync(0xffffffffu, sum, 2);
        const int row = top + half * 8 + threadIdx.x % 32 / 4;
        if (threadIdx.x % 4 == 0 && row < job.rows) job.row_sums[partial * job.rows + row] = sum;
      }
    }

    const Arguments& args;
    Shared& shared;
    const int warp;
    unsigned first_slot = 0, parity = 0;
  };
};

}  // namespace kforge
