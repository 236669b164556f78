// A persistent, warp-specialized GEMM for Hopper. One producer thread keeps a ring of stages full by TMA, running ahead
// into the next tile. Each consumer warpgroup multiplies 64 rows with wgmma. The blocks of a cluster multicast the
// operand tiles that they share. With LEFT_SUMS it also sums the left operand over K.
//
// `EpilogueSchedule` is Direct, Staged or Pooled, each in a header of its name. Only Pooled splits K within a cluster.
// `PingPong` wraps a Staged.
//
// It takes sizes under 2^31, and operands whose rows are a multiple of 8 long; padded.cuh lifts the last. `Paired`
// operands, where one wgmma covers both sides, exclude Pooled and Padded. `Added` ones exclude Padded, and `Batched`
// ones Staged too. Floats run in TF32. They are K-major, which k_major.cuh sees to, and none of those kinds.
#pragma once

#include "kforge/direct.cuh"

namespace kforge {

// An operand with a row stride. A `pitch` of 0 means that it is dense.
struct Pitched {
  const void* first;
  int64_t pitch;
  Pitched(const void* first, int64_t pitch = 0) : first(first), pitch(pitch) {}
};

// Loads an operand's TILE_MN x 64 tile by TMA. With multicast, each block loads its share of the rows for all. A
// K-major tile is one box of TILE_MN rows, and an MN-major one is TILE_MN / 64 boxes of 64 rows.
template <int TILE_MN, bool K_MAJOR, bool IN_TF32 = false>
struct TmaLoader {
  static constexpr int BOXES = K_MAJOR ? 1 : TILE_MN / BOX, BOX_ROWS = K_MAJOR ? TILE_MN : BOX;
  static_assert(BOX_ROWS <= 256, "a TMA box has at most 256 rows");
  static_assert(K_MAJOR || TILE_MN % BOX == 0, "wgmma reads an MN-major operand in whole boxes");
  int first_row;  // where this block's share starts: a multiple of 8, as the swizzle needs
  uint16_t mask;  // the multicast mask, or 0 without multicast

  static CUtensorMap map(const Pitched& matrix, int64_t size, int64_t k_size, int multicast_size) {
    constexpr CUtensorMapDataType TYPE = IN_TF32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    const int64_t rows = K_MAJOR ? size : k_size, columns = K_MAJOR ? k_size : size;
    return make_tensor_map<2, TYPE>(matrix.first, {rows, columns}, {matrix.pitch ? matrix.pitch : columns},
                                    {BOX_ROWS / multicast_size, IN_TF32 ? BOX / 2 : BOX});
  }

  // With two axes of batches. Each has its own bounds, so no tile reaches into the next matrix.
  template <class T>
  static CUtensorMap map(const StridedBatches<T>& from, int64_t batches, int64_t size, int64_t k_size,
                         int multicast_size) {
    const int64_t inner_stride = from.inner_count > 1 ? from.inner_stride : from.outer_stride;
    return make_tensor_map<4>(
        from.first, {batches / from.inner_count, from.inner_count, K_MAJOR ? size : k_size, K_MAJOR ? k_size : size},
        {from.outer_stride, inner_stride, from.pitch}, {1, 1, BOX_ROWS / multicast_size, BOX});
  }

  // The blocks that share the tile have ranks `stride` apart. This one has rank `rank`, and is number `share` of them.
  static KFORGE_DEVICE TmaLoader of(int multicast_size, int share, int rank, int stride) {
    const unsigned pair = 1 | 1 << stride;
    const unsigned all = multicast_size == 1 ? 0 : multicast_size == 2 ? pair : pair | pair << 2 * stride;
    return {share * (BOX_ROWS >> multicast_size / 2), uint16_t(all << (rank - share * stride))};
  }

  KFORGE_DEVICE void load(SwizzledRows<TILE_MN>& to, const CUtensorMap& map, int mn, int k, Mbarrier& full) const {
#pragma unroll
    for (int box = 0; box < BOXES; box++)
      tma_load(to.elements + (box * BOX + first_row) * BOX, map, (K_MAJOR ? mn : k) + first_row,
               K_MAJOR ? k : mn + box * BOX, full, mask);
  }

  KFORGE_DEVICE void load(SwizzledRows<TILE_MN>& to, const CUtensorMap& map, const Divisor& inner_count, unsigned batch,
                          int mn, int k, Mbarrier& full) const {
    const unsigned outer = inner_count.divmod(batch);
#pragma unroll
    for (int box = 0; box < BOXES; box++)
      tma_load<4>(to.elements + (box * BOX + first_row) * BOX, map,
                  {outer, batch, (K_MAJOR ? mn : k) + first_row, K_MAJOR ? k : mn + box * BOX}, full, mask);
  }
};

// Two consumer warpgroups take whole tiles of 128 rows in turn, so that one's epilogue runs under the other's mainloop.
// That pays where K is short or the epilogue long. It has no split-K.
template <class EpilogueSchedule>
struct PingPong : EpilogueSchedule {};
template <class EpilogueSchedule>
constexpr bool IS_PING_PONG = false;
template <class EpilogueSchedule>
constexpr bool IS_PING_PONG<PingPong<EpilogueSchedule>> = true;

template <class Operands_, int BM, int BN, int STAGES, bool LEFT_SUMS = false, class EpilogueSchedule = Direct<>>
struct WgmmaGemm {
  using Operands = Operands_;
  using T = typename Operands::Left;
  using Job = typename Operands::Job;
  static constexpr int SIDES = Operands::SIDES, WIDTH = BN / SIDES;  // an output tile's columns
  static constexpr int TERMS = Operands::TERMS;
  static constexpr bool BATCHED = Operands::BATCHED, IN_TF32 = std::is_same_v<T, float>;
  using Schedule = typename EpilogueSchedule::template ForTile<BM, WIDTH>;
  using LeftLoader = TmaLoader<BM, Operands::LEFT_K, IN_TF32>;
  using RightLoader = TmaLoader<WIDTH, Operands::RIGHT_K, IN_TF32>;
  static constexpr int BK = BOX * 2 / sizeof(T), CONSUMERS = BM / 64 * 128;
  static_assert(std::is_same_v<T, typename Operands::Right>, "tensor cores take one type");
  static_assert(sizeof(T) == 2 || (IN_TF32 && SIDES * TERMS == 1 && !BATCHED && !LEFT_SUMS), "TF32 takes a plain GEMM");
  static_assert(BM == 64 || BM == 128 || (BM == 192 && BN <= 192), "the accumulators must fit in the register file");
  static_assert(!Operands::PROMOTED || (BM <= 128 && BN <= 192), "a promoted sum takes twice as many");
  static constexpr bool PING_PONG = IS_PING_PONG<EpilogueSchedule>;
  static_assert(!PING_PONG || (BM == 128 && BN <= 192), "a warpgroup holds the accumulators of a whole tile");
  static_assert(!PING_PONG || (Schedule::PERSISTENT && !LEFT_SUMS && !Operands::PROMOTED && !Operands::STREAM_K));
  static_assert(STAGES >= 2, "a stage is released one step late");
  static_assert(!BATCHED || (SIDES * TERMS == 1 && !LEFT_SUMS && Schedule::SPLIT_K), "these take only one batch");
  static_assert(!Operands::STREAM_K || (Schedule::PERSISTENT && !LEFT_SUMS), "a block goes on to its share's pieces");

  struct Stage {
    SwizzledRows<BM> left;
    SwizzledRows<WIDTH> right[SIDES];
  };
  static_assert(sizeof(Stage) == (BM + BN) * BK * sizeof(T), "one wgmma reads both sides as one tile");
  struct Shared {
    Stage stages[STAGES];
    typename Schedule::Shared schedule;  // aligned to 1024 bytes, as it follows the stages
    alignas(128) uint32_t ones[64];      // a 16 x 8 right operand, for LEFT_SUMS
    Mbarrier full[STAGES], empty[STAGES];
  };
  static constexpr int SHARED_BYTES = sizeof(Shared);
  static_assert(SHARED_BYTES <= 227 * 1024, "a block has at most 227 KiB of shared memory");
  static_assert(Schedule::REUSED_STAGE_BYTES <= STAGES * sizeof(Stage), "the epilogue needs more stages to reuse");

  // The largest tiles need the producer's registers, and setmaxnreg works only on whole warpgroups.
  static constexpr bool SETMAXNREG = BM * BN * (1 + Operands::PROMOTED + PING_PONG) > 128 * 192;
  static constexpr int THREADS = CONSUMERS + (SETMAXNREG ? 128 : 32);
  static constexpr int BLOCKS = BM * BN * (1 + PING_PONG) <= 64 * 128 && BM <= 128 && SHARED_BYTES <= 113 * 1024 ? 2 : 1;

  struct OneBatch {
    CUtensorMap left[TERMS], right[TERMS][SIDES];
    typename Schedule::Arguments schedule;
    Job job;
    int first_steps[TERMS];
  };
  struct Batches : OneBatch { Divisor left_inner, right_inner; };
  using Arguments = std::conditional_t<BATCHED, Batches, OneBatch>;
  using Matrices = std::conditional_t<BATCHED, OneOperand<Operands, T>, Pitched>;

  template <class Kernel, class Context>
  static Job launch(Queue& queue, Kernel kernel, const Context& context,
                    const LeftOperand<Operands, T, Matrices>& left, const RightOperand<Operands, T, Matrices>& right,
                    const Extent& extent, Division division, const Staging& staging = {}) {
    // Cluster split-K is not persistent, and st.async needs a cluster of at least two
    division.cluster.k_splits = Schedule::PERSISTENT ? 1 : greatest(division.cluster.k_splits, 2);
    if (!Schedule::SPLIT_K || SIDES == 2 || PING_PONG) division.splits = 1;
    Job job;
    if constexpr (Operands::STREAM_K) job = Job::template divide<BM, BN, BK>(queue, extent, division, Operands::STREAM_K);
    else job = Product::divide<BM, WIDTH, BK, LEFT_SUMS>(queue, pad_k_to_steps<BK>(extent, left), division);
    const auto schedule = Schedule::arguments(queue, job, staging);
    if (!queue.live()) return job;
    Grid grid = {job.tiles(), THREADS, SHARED_BYTES, job.cluster.size()};
    if constexpr (Operands::STREAM_K) {
      grid.blocks = job.grid * grid.cluster;
    } else if (Schedule::PERSISTENT) {  // the fewest blocks that still finish in the fewest waves
      const int64_t waves = ceil_div(grid.blocks, queue.resident(kernel, grid, BLOCKS));
      grid.blocks = ceil_div(grid.blocks / grid.cluster, waves) * grid.cluster;
    }
    Arguments arguments = {};
    arguments.schedule = schedule, arguments.job = job;
    if constexpr (BATCHED) {
      map_batches(arguments, strided<Operands::LEFT_K>(left, job.rows, job.k_size),
                  strided<Operands::RIGHT_K>(right, job.columns, job.k_size));
    } else if constexpr (TERMS > 1) {
      for (int term = 0, step = 0; term < TERMS; step += ceil_div(left.at[term++].k_size, BK)) {
        map_term(arguments, term, left.at[term].matrix, right.at[term].matrix, left.at[term].k_size);
        arguments.first_steps[term] = step;
      }
    } else {
      map_term(arguments, 0, left, right, job.k_size);
    }
    queue.launch(kernel, grid, context, arguments);
    return job;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Arguments& arguments, const Epilogue& epilogue) {
    extern __shared__ __align__(1024) unsigned char wgmma_shared[];
    Shared& shared = *reinterpret_cast<Shared*>(wgmma_shared);
    if (threadIdx.x == CONSUMERS) {
#pragma unroll
      for (const CUtensorMap& map : arguments.left) prefetch_tensor_map(map);
#pragma unroll
      for (int n = 0; n < TERMS * SIDES; n++) prefetch_tensor_map(arguments.right[n / SIDES][n % SIDES]);
    }

    // The shuffle tells the compiler that the warp index is uniform, so descriptors stay in uniform registers.
    const int warp = __shfl_sync(0xffffffffu, threadIdx.x / 32, 0);
    if (warp >= CONSUMERS / 32) {
      if constexpr (SETMAXNREG) setmaxnreg_dec<PING_PONG ? 24 : BM == 128 ? 40 : 32>();
      produce(arguments, shared, warp == CONSUMERS / 32);
    } else {
      init(arguments, shared, warp);
      if constexpr (SETMAXNREG) setmaxnreg_inc<PING_PONG ? 240 : BM == 128 ? 232 : 160>();
      if constexpr (PING_PONG) consume_in_turn(arguments, shared, warp, epilogue);
      else consume(arguments, shared, warp, epilogue);
    }
  }

 private:
  template <class Right>
  static void map_term(Arguments& arguments, int term, const Pitched& left, const Right& right, int64_t k_size) {
    const Product& job = arguments.job;
    arguments.left[term] = LeftLoader::map(left, job.rows, k_size, job.cluster.columns);
    for (int side = 0; side < SIDES; side++)
      arguments.right[term][side] =
          RightLoader::map(matrix_of(right, side, k_size), job.columns, k_size, job.cluster.rows);
  }

  static void map_batches(Batches& arguments, const StridedBatches<T>& left, const StridedBatches<T>& right) {
    const Product& job = arguments.job;
    arguments.left[0] = LeftLoader::map(left, job.batches, job.rows, job.k_size, job.cluster.columns);
    arguments.right[0][0] = RightLoader::map(right, job.batches, job.columns, job.k_size, job.cluster.rows);
    arguments.left_inner = Divisor::of(left.inner_count), arguments.right_inner = Divisor::of(right.inner_count);
  }

  template <bool K_MAJOR>
  static StridedBatches<T> strided(const T* dense, int64_t size, int64_t k_size) {
    return {dense, K_MAJOR ? k_size : size, size * k_size};
  }
  template <bool>
  static StridedBatches<T> strided(const StridedBatches<T>& batches, int64_t, int64_t) { return batches; }

  static Pitched matrix_of(const Pitched& right, int, int64_t) { return right; }
  static Pitched matrix_of(const Sides<T>& sides, int side, int64_t k_size) {
    const auto [matrix, columns, start] = side ? sides.second : sides.first;
    return Operands::RIGHT_K ? Pitched(matrix + start * k_size) : Pitched(matrix + start, columns);
  }

  static KFORGE_DEVICE bool has(const Job& job, unsigned unit) {
    if constexpr (Operands::STREAM_K) return job.has(unit);
    else return unit < job.order.units;
  }

  static KFORGE_DEVICE Tile tile_of(const Job& job, unsigned unit) {
    Tile tile =
        job.template tile<BM, WIDTH, BATCHED, Schedule::SPLIT_K>(unit, ClusterCoord::of(cluster_rank(), job.cluster));
    int row = tile.row, column = tile.column;
    asm volatile("" : "+r"(row), "+r"(column));  // or the compiler sinks this arithmetic onto the critical path
    tile.row = row, tile.column = column;
    return tile;
  }

  // The consumers' prologue. It is on a small GEMM's critical path, so three warps share it, while the producer
  // computes its first tile's coordinates.
  static KFORGE_DEVICE void init(const Arguments& arguments, Shared& shared, int warp) {
    const Cluster& cluster = arguments.job.cluster;
    if (elect_one()) {
      if (warp == 0) {
#pragma unroll
        for (Mbarrier& full : shared.full) full.init(1);
      } else if (warp == 1) {  // a stage is empty once every consumer warp of every multicast block has read it
#pragma unroll
        for (Mbarrier& empty : shared.empty) empty.init((PING_PONG ? 4 : CONSUMERS / 32) * cluster.multicast_size());
      } else if (warp == 2) {
        Schedule::init(arguments.schedule, shared.schedule, arguments.job);
      }
    }
    if constexpr (LEFT_SUMS)
      if (threadIdx.x < 64) shared.ones[threadIdx.x] = TWO_ONES<T>, fence_proxy_async();
    fence_mbarrier_init();
    named_barrier_sync<THREADS>();
    if (cluster.size() > 1) cluster_arrive(), cluster_wait();
    await_earlier();
  }

  static KFORGE_DEVICE void produce(const Arguments& arguments, Shared& shared, bool is_load_warp) {
    const Job& job = arguments.job;
    const Cluster& cluster = job.cluster;
    const ClusterCoord coord = ClusterCoord::of(cluster_rank(), cluster);
    const LeftLoader left = LeftLoader::of(cluster.columns, coord.column, cluster_rank(), cluster.rows);
    const RightLoader right = RightLoader::of(cluster.rows, coord.row, cluster_rank(), 1);
    unsigned unit = cluster_index();
    Tile tile = tile_of(job, unit);
    const auto load = [&](Stage& stage, Mbarrier& full, int step) {
      int term = 0, before = 0;
#pragma unroll
      for (int n = 1; n < TERMS; n++)
        if (step >= arguments.first_steps[n]) term = n, before = arguments.first_steps[n];
      full.arrive_expect_tx(sizeof(Stage));
      if constexpr (BATCHED) {
        left.load(stage.left, arguments.left[0], arguments.left_inner, tile.batch, int(tile.row), step * BK, full);
        right.load(stage.right[0], arguments.right[0][0], arguments.right_inner, tile.batch, int(tile.column),
                   step * BK, full);
      } else {
        left.load(stage.left, arguments.left[term], int(tile.row), (step - before) * BK, full);
#pragma unroll
        for (int side = 0; side < SIDES; side++)
          right.load(stage.right[side], arguments.right[term][side], int(tile.column), (step - before) * BK, full);
      }
    };

    // Prologue. A multicast must wait until the other blocks have initialized their barriers
    named_barrier_sync<THREADS>();
    if (cluster.size() > 1) cluster_arrive();
    if (cluster.multicast_size() > 1) cluster_wait();
    await_earlier();

    // Loads without multicast need not wait, so they fill the ring first. But under racecheck no thread passes the
    // cluster barrier until all have called wait on it, so this warp does that before it first waits for its consumers.
    PipelineState<STAGES> ring;
    if (!Schedule::PERSISTENT && cluster.multicast_size() == 1) {
      const int steps = least(tile.last - tile.first, STAGES);
      if (is_load_warp && elect_one()) {
#pragma unroll 1
        for (int n = 0; n < steps; n++) load(shared.stages[n], shared.full[n], tile.first + n);
      }
      __syncwarp();
      cluster_wait();
      tile.first += steps, ring.parity = 1;
    }

    // Producer mainloop, over all of this block's tiles
    if (is_load_warp && elect_one()) {
      while (true) {
#pragma unroll 1
        for (int step = tile.first; step < tile.last; step++, ring.advance()) {
          shared.empty[ring.stage].wait(ring.parity ^ 1);
          load(shared.stages[ring.stage], shared.full[ring.stage], step);
        }
        if (!Schedule::PERSISTENT || !has(job, unit += cluster_count())) break;
        tile = tile_of(job, unit);
      }

      // The block's shared memory must outlive the other blocks' last arrivals at its barriers
#pragma unroll 1
      for (int n = 0; n < STAGES && cluster.multicast_size() > 1; n++, ring.advance())
        shared.empty[ring.stage].wait(ring.parity ^ 1);
    }
    __syncwarp();
    Schedule::producer_tail(job);
  }

  template <class Epilogue>
  static KFORGE_DEVICE void consume(const Arguments& arguments, Shared& shared, int warp, const Epilogue& epilogue) {
    const Job& job = arguments.job;
    const unsigned lane = threadIdx.x % 32, multicast_size = job.cluster.multicast_size();
    const auto release = [&](int stage) {
      if (lane < multicast_size) shared.empty[stage].arrive_remote((cluster_rank() & -multicast_size) + lane);
    };
    const uint64_t ones = make_descriptor(shared_address(shared.ones), 128, 128, false);
    const uint64_t lefts = box_descriptor<Operands::LEFT_K>(shared.stages[0].left.elements + warp / 4 * BOX * BOX, 0);
    const uint64_t rights = box_descriptor<Operands::RIGHT_K>(shared.stages[0].right[0].elements, 0);
    Schedule schedule = {arguments.schedule, shared.schedule, warp};
    PipelineState<STAGES> ring;
    float acc[BN / 2] = {};
    unsigned unit = cluster_index();
    do {
      const Tile tile = tile_of(job, unit);
      const bool is_piece = Operands::STREAM_K && tile.split >= 0;  // which has no epilogue

      // Mainloop. One step's wgmmas stay in flight while the next are issued, so a stage is released one step late
      float left_sums[4] = {};
      const auto multiply = [&](float (&sums)[BN / 2], int first, int last) {
        int previous = 0;
#pragma unroll 1
        for (int step = first; step < last; step++, previous = ring.stage, ring.advance()) {
          const auto left = [&](int k) {
            return advance_descriptor<Operands::LEFT_K>(lefts, ring.stage * sizeof(Stage), k);
          };
          const auto right = [&](int k) {
            return advance_descriptor<Operands::RIGHT_K>(rights, ring.stage * sizeof(Stage), k);
          };
          if (!is_piece) schedule.before_step(step, job, tile, epilogue);
          shared.full[ring.stage].wait(ring.parity);
          if (LEFT_SUMS && step >= tile.sum_first && step < tile.sum_last) {
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < BOX; k += 16) wgmma<T, 8, Operands::LEFT_K, true>(left_sums, left(k), ones, true);
            wgmma_commit();
          }
          wgmma_fence();
#pragma unroll
          for (int k = 0; k < BOX; k += 16)  // descriptors count in 16 bits
            wgmma<T, BN, Operands::LEFT_K, Operands::RIGHT_K>(sums, left(k), right(k), k > 0 || step > first);
          wgmma_commit();
          wgmma_wait<1>();
          if (step > first) release(previous);
        }
        wgmma_wait<0>();
        if (Schedule::PERSISTENT || last > first) release(previous);
      };
      if constexpr (Operands::PROMOTED) {
        // Tensor cores truncate as they add, so FADDs take over after each run. All terms but the last are tiny
        const int large = arguments.first_steps[TERMS - 1];
        float part[BN / 2];
#pragma unroll
        for (float& total : acc) total = 0;
#pragma unroll 1
        for (int first = tile.first, last; first < tile.last; first = last) {
          last = least(first < large ? least(first + 256, large) : first + 4, tile.last);
          multiply(part, first, last);
          fence_registers(part);
          if (first < large) {  // where they are not finite, the last term alone has the right infinity or NaN
#pragma unroll
            for (float& sum : part) sum = fabsf(sum) < INFINITY ? sum : 0.0f;
          }
#pragma unroll
          for (int i = 0; i < BN / 2; i++) acc[i] += part[i];
        }
      } else {
        multiply(acc, tile.first, tile.last);
      }

      // Epilogue
      fence_registers(acc);
      if constexpr (LEFT_SUMS) {
        fence_registers(left_sums);
        job.store_left_sums(tile, warp * 16, left_sums);
      }
      if constexpr (Operands::STREAM_K)
        if (is_piece) job.template store_piece<BM, BN, 16, BN>(acc, tile, warp * 16, 0);
      if (!is_piece) schedule.run(acc, job, tile, epilogue, shared.stages);
    } while (Schedule::PERSISTENT && has(job, unit += cluster_count()));
    schedule.consumer_tail();
  }

  // A warpgroup waits for its turn before it waits for a stage, since a parity tells only two rounds of the ring apart.
  template <class Epilogue>
  static KFORGE_DEVICE void consume_in_turn(const Arguments& arguments, Shared& shared, int warp,
                                            const Epilogue& epilogue) {
    const Job& job = arguments.job;
    const unsigned lane = threadIdx.x % 32, multicast_size = job.cluster.multicast_size(), group = warp / 4;
    const auto release = [&](int stage) {
      if (lane < multicast_size) shared.empty[stage].arrive_remote((cluster_rank() & -multicast_size) + lane);
    };
    const uint64_t lefts = box_descriptor<Operands::LEFT_K>(shared.stages[0].left.elements, 0);
    const uint64_t rights = box_descriptor<Operands::RIGHT_K>(shared.stages[0].right[0].elements, 0);
    Schedule schedule = {arguments.schedule, shared.schedule, warp};
    PipelineState<STAGES> ring;
    if (group) ring.skip(job.steps);
    for (unsigned unit = cluster_index() + group * cluster_count(); has(job, unit); unit += 2 * cluster_count()) {
      // The schedule places a warp by its index in the block, so it is given each half as a tile that begins higher up
      Tile half = tile_of(job, unit);
      half.row -= group * 64, half.first = 0, half.last = job.steps;
      Tile next = half;
      next.row += 64;

      // Mainloop. Zeroed here, the accumulators are dead once the epilogue has read them, and it gets their registers
      float upper[BN / 2] = {}, lower[BN / 2] = {};
      fence_registers(upper), fence_registers(lower);
      if (unit >= cluster_count()) named_barrier_sync(2 + group, CONSUMERS);
      int previous = 0;
#pragma unroll 1
      for (int step = 0; step < job.steps; step++, previous = ring.stage, ring.advance()) {
        shared.full[ring.stage].wait(ring.parity);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < BOX; k += 16) {
          const uint32_t stage = ring.stage * sizeof(Stage);
          const auto left = [&](uint32_t bytes) { return advance_descriptor<Operands::LEFT_K>(lefts, bytes, k); };
          const uint64_t right = advance_descriptor<Operands::RIGHT_K>(rights, stage, k);
          wgmma<T, BN, Operands::LEFT_K, Operands::RIGHT_K>(upper, left(stage), right, k > 0 || step > 0);
          wgmma<T, BN, Operands::LEFT_K, Operands::RIGHT_K>(lower, left(stage + sizeof(Box)), right, k > 0 || step > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release(previous);
        schedule.before_step(step, job, half, epilogue);
        if (step == prefetch_step(next)) schedule.prefetch(job, next, epilogue);
      }
      if (has(job, unit + cluster_count())) named_barrier_arrive(3 - group, CONSUMERS);
      wgmma_wait<0>();
      release(previous);
      ring.skip(job.steps);

      // Epilogue
      fence_registers(upper), fence_registers(lower);
      schedule.run(upper, job, half, epilogue, nullptr);
      schedule.load_source(next);
      schedule.run(lower, job, next, epilogue, nullptr);
    }
    schedule.consumer_tail();
  }
};

}  // namespace kforge
