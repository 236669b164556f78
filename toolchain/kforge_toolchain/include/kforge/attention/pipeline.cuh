// The producer's side of a persistent, warp-specialized sweep, for 16-bit types on sm_90a. A block takes one item, a
// tile of rows, after another. Its last warpgroup feeds the others, and each warp of that has one job:
//
//   0      claims the next item, and loads its rows
//   1      leaves a note with each tile of columns: where it is, whether it is masked, and its columns' values
//   2, 3   load the tiles of one streamed operand each
#pragma once

#include "kforge/attention/wgmma.cuh"
#include "kforge/memory/zeros.cuh"

namespace kforge::attention {

// A tensor map of matrices that begin anywhere. Its two outer axes count elements from the tensor's start, so one form
// serves every layout of batches and heads, while a box still ends where its matrix does.
struct MatrixMap {
  static constexpr int64_t FAR = 1 << 30, NEAR = 8;

  template <class T>
  static CUtensorMap of(Strided<T> tensor, int64_t rows, int64_t width, int box_rows) {
    const int64_t sizes[] = {1024, FAR / NEAR, rows, width};
    return make_tensor_map(tensor.first, sizes, {FAR, NEAR, tensor.pitch}, {1, 1, box_rows, BOX});
  }

  // Calls `f(at, bytes)` for each box of a tile: with its coordinates, and where it lies in the tile.
  template <int ROWS, int WIDTH, class F>
  static KFORGE_DEVICE void for_boxes(uint64_t start, int row, F f) {
#pragma unroll
    for (int column = 0; column < WIDTH; column += BOX) {
      const int64_t at[] = {int64_t(start / FAR), int64_t(start % FAR / NEAR), row, column};
      f(at, column * ROWS * 2);
    }
  }
};

struct PipelineJob : Job {
  CUtensorMap residents[2], streams[2];
  unsigned items;
};

// ROW_STAGES of rows and STAGES of columns come first in shared memory, then the kernel's OWN bytes, then `Control`.
// One that ADDS_DQ goes through the columns in step with other blocks, and its counter is cleared with dQ.
template <class Sweep, int WARPS, int BN, int ROW_STAGES, int STAGES, int OWN, bool ADDS_DQ, int... WIDTHS>
class Pipeline : public WgmmaTile<Sweep, WARPS, BN, STAGES, WIDTHS...> {
  using Base = typename Pipeline::WgmmaTile;
  using Block = typename Base::Block;
  static_assert(Sweep::STREAMS == 2 && ROW_STAGES <= 2, "a warp for each stream, and no more than four items at once");

 public:
  using Tiles = typename Base::Tiles;
  static constexpr int BM = Base::BM, THREADS = WARPS * 32 + 128, BLOCKS = 1;

  // For so many `blocks`, at most. Columns are never split.
  static PipelineJob job(const Sweep& sweep, Queue& queue, int blocks) {
    const Extent extent = sweep.extent();
    PipelineJob job = {Job::of(sweep, queue, BM, BN, 0, /*packs=*/false)};
    job.items = unsigned(job.blocks), job.blocks = least<int64_t>(job.blocks, blocks);
    // With two items a block in each section, a short one can make up for a long one.
    const int64_t sections = greatest<int64_t>((job.items + job.blocks) / (2 * job.blocks), 1);
    job.section = greatest(job.section, int(ceil_div(extent.batches, sections)));
    if (job.items > job.blocks && !ADDS_DQ) job.claimed = take_zeros<unsigned>(queue, 1);
    for (int n = 0; n < Sweep::PRODUCTS && queue.live(); n++)
      job.residents[n] = MatrixMap::of(sweep.resident_tensor(n), extent.rows, sweep.width(n), BM);
    for (int n = 0; n < Sweep::STREAMS && queue.live(); n++)
      job.streams[n] = MatrixMap::of(sweep.streamed_tensor(n), extent.columns, sweep.width(n), BN);
    return job;
  }

 protected:
  // A forward pass frees a tile's keys before it has read their note.
  static constexpr int NOTES = STAGES + !ADDS_DQ, ITEMS = 4;
  static constexpr unsigned FIRST = ROW_STAGES * Tiles::ROW_BYTES, OWN_AT = FIRST + STAGES * Tiles::COLUMN_BYTES;

  struct Item : Block {
    int tiles;  // none after the last item
    bool descends;
  };
  struct alignas(16) Note {
    Position at;
    int is_whole;
    alignas(16) typename Sweep::Column columns[Base::HAS_COLUMNS ? BN : 1];
  };
  struct Control {
    Item items[ITEMS];
    Note notes[NOTES];
    typename Sweep::Row rows[ROW_STAGES][BM];
    Mbarrier wanted, located[ITEMS], rows_full[ROW_STAGES], rows_empty[ROW_STAGES], full[2][STAGES], empty[2][STAGES];
    Mbarrier own[4];  // the kernel's, at which all consumers arrive
  };

 public:
  static constexpr int SHARED = OWN_AT + OWN + sizeof(Control);

 protected:
  template <class Consume>
  static KFORGE_DEVICE void specialize(char* shared, const Sweep& sweep, const PipelineJob& job, Consume consume) {
    Control& control = *reinterpret_cast<Control*>(shared + OWN_AT + OWN);
    if (threadIdx.x == 0) {
      constexpr int WARP = 32, TMA = 1, CONSUMERS = WARPS * WARP;  // arrivals
      control.wanted.init(WARP);
      for (Mbarrier& each : control.located) each.init(WARP);
      for (Mbarrier& each : control.own) each.init(CONSUMERS);
      for (int i = 0; i < ROW_STAGES; i++) control.rows_full[i].init(TMA + WARP), control.rows_empty[i].init(CONSUMERS);
      for (int i = 0; i < STAGES; i++)
        for (int n = 0; n < 2; n++) control.full[n][i].init(n ? TMA : TMA + WARP), control.empty[n][i].init(CONSUMERS);
      fence_proxy_async();
    }
    __syncthreads();
    constexpr int CONSUMER = WARPS == 8 ? 232 : 160, PRODUCER = WARPS == 8 ? 40 : 32;
    static_assert(WARPS == 8 || WARPS == 12, "the registers are shared out for two or three consumers");
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (warp >= WARPS) {
      setmaxnreg_dec<PRODUCER>();
      if (warp == WARPS) feed_rows(shared, control, sweep, job);
      else feed_columns(shared, control, sweep, job, warp - WARPS - 2);
    } else {
      setmaxnreg_inc<CONSUMER>();
      consume(control);
    }
  }

  // Every lane does. Racecheck does not take one lane's arrival to order the others' accesses, even after __syncwarp.
  static KFORGE_DEVICE void arrive(Mbarrier& barrier) {
    __syncwarp();
    barrier.arrive();
  }

  // Gives its tiles, by a shuffle, so that loops over them are known to be uniform.
  static KFORGE_DEVICE int await_item(Control& control, unsigned n) {
    control.located[n % ITEMS].wait(n / ITEMS % 2);
    return __shfl_sync(ALL_LANES, control.items[n % ITEMS].tiles, 0);
  }
  static KFORGE_DEVICE void await_rows(Control& control, unsigned n) {
    control.rows_full[n % ROW_STAGES].wait(n / ROW_STAGES % 2);
  }
  static KFORGE_DEVICE unsigned rows_at(unsigned n) { return n % ROW_STAGES * Tiles::ROW_BYTES; }
  static KFORGE_DEVICE unsigned columns_at(int stage) { return FIRST + stage * Tiles::COLUMN_BYTES; }

 private:
  using Walk = ColumnTiles<BN, ADDS_DQ>;

  static KFORGE_DEVICE void feed_rows(char* shared, Control& control, const Sweep& sweep, const PipelineJob& job) {
    const unsigned lane = threadIdx.x % 32;
    for (unsigned n = 0, index = blockIdx.x;; n++) {
      Item& item = control.items[n % ITEMS];
      int tiles = 0;
      if (index < job.items) {
        if (lane == 0) {
          static_cast<Block&>(item) = Base::locate(sweep, job, index);
          item.descends = index % (job.section * job.runs * job.row_tiles) / gridDim.x % 2 == 0;
        }
        __syncwarp();
        tiles = greatest(Walk::count(sweep, job, item), 1);
      }
      if (lane == 0) item.tiles = tiles;
      arrive(control.located[n % ITEMS]);
      if (!tiles) return;

      const auto for_boxes = [&](auto f) {
        const unsigned row = item.row_tile * BM;
        for_each<Sweep::PRODUCTS>([&](auto p) {
          constexpr int P = decltype(p)::value;
          const auto start = sweep.resident(P, item.batch, item.rows.first - row) - sweep.resident_tensor(P).first;
          char* const to = shared + rows_at(n) + Tiles::template rows<P>(shared).offset;
          MatrixMap::for_boxes<BM, Tiles::width(P)>(
              start, row, [&](auto& at, int bytes) { f(to + bytes, job.residents[P], at); });
        });
      };
      Mbarrier& full = control.rows_full[n % ROW_STAGES];
      if (ROW_STAGES == 1 && n && elect_one()) for_boxes([](char*, auto& map, auto& at) { tma_prefetch(map, at); });
      control.rows_empty[n % ROW_STAGES].wait(n / ROW_STAGES % 2 ^ 1);
      if (elect_one()) {
        full.arrive_expect_tx(Tiles::ROW_BYTES);
        for_boxes([&](char* to, auto& map, auto& at) { tma_load(to, map, at, full); });
      }
#pragma unroll 1
      for (int row = lane; row < BM; row += 32)
        control.rows[n % ROW_STAGES][row] = sweep.row(item.batch, item.rows.clamped(row));
      arrive(full);

      // An item that is claimed late goes to the block that is free first.
      control.wanted.wait(n % 2);
      if (lane == 0) index = gridDim.x + (job.claimed ? atomicAdd(job.claimed, 1u) : 0);
      index = __shfl_sync(ALL_LANES, index, 0);
    }
  }

  // The notes are `stream` -1, and travel with stream 0.
  static KFORGE_DEVICE void feed_columns(char* shared, Control& control, const Sweep& sweep, const PipelineJob& job,
                                         int stream) {
    constexpr int AHEAD = 4;  // tiles, which last as long as it takes to claim an item and load its rows
    PipelineState<STAGES> ring;
    PipelineState<NOTES> notes;
    for (unsigned n = 0; const int tiles = await_item(control, n); n++) {
      const Item& item = control.items[n % ITEMS];
      Walk walk(item.first_tile);
#pragma unroll 1
      for (int left = tiles; left; left--, ring.advance(), notes.advance()) {
        // An item that the mask empties gets one tile past the end, which is all zeros and adds nothing.
        ColumnTile tile = walk.next(sweep, job, item);
        if (!tile.exists) tile.at.column = job.column_tiles * BN;
        Mbarrier &full = control.full[stream > 0][ring.stage], &empty = control.empty[stream > 0][ring.stage];
        if (stream < 0) {
          if (left == least(tiles, AHEAD)) arrive(control.wanted);
          write_note(control.notes[notes.stage], sweep, item.batch, tile, [&] { empty.wait(ring.parity ^ 1); });
          arrive(full);
        }
        for_each<2>([&](auto s) {
          constexpr int S = decltype(s)::value;
          if (stream != S) return;
          const auto start = sweep.streamed(S, item.batch, {tile.at.group, 0}) - sweep.streamed_tensor(S).first;
          char* const to = shared + Tiles::template columns<S>(shared, columns_at(ring.stage)).offset;
          empty.wait(ring.parity ^ 1);
          if (!elect_one()) return;
          full.arrive_expect_tx(BN * Tiles::width(S) * 2);
          MatrixMap::for_boxes<BN, Tiles::width(S)>(
              start, tile.at.column, [&](auto& at, int bytes) { tma_load(to + bytes, job.streams[S], at, full); });
        });
        __syncwarp();
      }
    }
  }

  template <class AwaitRoom>
  static KFORGE_DEVICE void write_note(Note& note, const Sweep& sweep, const typename Sweep::Batch& batch,
                                       const ColumnTile& tile, AwaitRoom await_room) {
    const int lane = threadIdx.x % 32, last = int(sweep.extent().columns) - 1;
    const auto own = [&](int i) { return Position{tile.at.group, least(tile.at.column + i * 32 + lane, last)}; };
    typename Sweep::Loaded loaded[BN / 32];
#pragma unroll
    for (int i = 0; i < BN / 32; i++) loaded[i] = sweep.load_column(batch, own(i));
    await_room();
    if (lane == 0) note.at = tile.at, note.is_whole = tile.is_whole;
    if constexpr (Base::HAS_COLUMNS) {
#pragma unroll
      for (int i = 0; i < BN / 32; i++) note.columns[i * 32 + lane] = sweep.column(batch, own(i), loaded[i]);
    }
  }
};

}  // namespace kforge::attention
