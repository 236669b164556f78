// WgmmaGemm's epilogue schedule (see direct.cuh) for AddToEarlier. TMA stores the first chunk's totals, and adds each
// later one's in L2, so no warp waits for the earlier sums. An element is added to once in a launch, and so repeats bit
// for bit. There is no split-K, and the rows are a multiple of 8 long.
#pragma once

#include "kforge/chunked/chunk.cuh"
#include "kforge/direct.cuh"

namespace kforge {

// Shared memory holds COLUMNS of a tile's columns.
template <int COLUMNS>
struct StagedSums {
  template <int BM, int BN>
  struct ForTile {
    static constexpr int WIDTH = 32, BOXES = BN / WIDTH, SLOTS = COLUMNS / WIDTH;  // a box's row has 128 bytes
    static_assert(BN % WIDTH == 0 && COLUMNS % WIDTH == 0 && SLOTS >= 1, "a slot is a TMA box of 32 columns");
    static constexpr bool PERSISTENT = true, SPLIT_K = false;
    static constexpr int REUSED_STAGE_BYTES = 0;

    struct alignas(16) Slot { unsigned char bytes[16 * WIDTH * sizeof(float)]; };  // aligned as in staged.cuh
    struct Arguments { CUtensorMap map; };
    struct Shared { Slot slots[BM / 16][SLOTS]; };

    static Arguments arguments(Queue& queue, Product& job, const Staging& staging) {
      if (!queue.live()) return {};
      return {make_tensor_map<2, CU_TENSOR_MAP_DATA_TYPE_FLOAT32>(staging.results[0], {job.rows, job.columns},
                                                                  {staging.pitches[0]}, {16, WIDTH})};
    }

    static KFORGE_DEVICE void init(const Arguments& args, Shared&, const Product&) { prefetch_tensor_map(args.map); }
    static KFORGE_DEVICE void producer_tail(const Product&) {}
    KFORGE_DEVICE void load_source(const Tile&) {}

    // A prefetch of the sums would only delay the operands' loads.
    KFORGE_DEVICE void before_step(int, const Product&, const Tile&, const AddToEarlier&) {}
    KFORGE_DEVICE void prefetch(const Product&, const Tile&, const AddToEarlier&) {}

    KFORGE_DEVICE void run(const float (&acc)[BN / 2], const Product&, const Tile& tile, const AddToEarlier& epilogue,
                           void*) {
      const int lane = threadIdx.x % 32, top = int(tile.row) + warp * 16;
#pragma unroll
      for (int box = 0; box < BOXES; box++, next_slot = (next_slot + 1) % SLOTS) {
        unsigned char* slot = shared.slots[warp][next_slot].bytes;
        tma_store_wait<SLOTS - 1>();
        __syncwarp();
#pragma unroll
        for (int pair = 0; pair < WIDTH / 4; pair++) {
          const int row = pair % 2 * 8 + lane / 4, column = pair / 2 * 8 + lane % 4 * 2, first = box * WIDTH / 2 + pair * 2;
          *reinterpret_cast<float2*>(slot + swizzle<BOX>((row * WIDTH + column) * sizeof(float))) =
              make_float2(acc[first], acc[first + 1]);
        }
        fence_proxy_async();
        __syncwarp();
        if (elect_one()) {
          if (epilogue.has_earlier) tma_add(slot, args.map, top, int(tile.column) + box * WIDTH);
          else tma_store(slot, args.map, top, int(tile.column) + box * WIDTH);
          tma_store_commit();
        }
      }
    }

    KFORGE_DEVICE void consumer_tail() { tma_store_wait<0>(); }

    const Arguments& args;
    Shared& shared;
    const int warp;
    unsigned next_slot = 0;
  };
};

}  // namespace kforge
