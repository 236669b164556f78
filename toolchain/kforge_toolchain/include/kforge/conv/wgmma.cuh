// A float32 convolution of a planar image, or a transposed one, as an implicit GEMM on wgmma: pixels by output
// channels, in 3xTF32 or with one TF32 product.
//
// The left operand goes from L1 straight to registers, where it is split. K runs in the filter's own order, so
// neighbouring lanes read neighbouring taps, and no channel is padding. A first kernel cuts the filter into steps of K.
// Each has its weights as wgmma reads them, and says where its taps lie.
//
// Blocks are persistent. Each keeps one slice of the output channels, and takes every tile through all of that slice's
// steps, phase after phase. Its warpgroups share only the ring of steps, so one's loads and epilogue overlap the
// others' products.
#pragma once

#include "kforge/arch/sm90.cuh"
#include "kforge/conv/window.cuh"
#include "kforge/gemm_tf32x3.cuh"

namespace kforge::conv {

// A warpgroup takes 64 pixels. A group's channels of one padded image must have under 2^31 elements.
template <class Window, int BN, int BK, int STAGES, int WARPGROUPS, int BLOCKS_, bool SPLIT>
struct WgmmaConv {
  using D = typename Window::D;
  using H = typename Window::H;
  using W = typename Window::W;
  static constexpr int THREADS = 128 * WARPGROUPS, BLOCKS = BLOCKS_, BM = 64 * WARPGROUPS, RANK = Window::RANK;
  static constexpr int WN = BN > 96 ? 64 : BN, OWN = BK / 4;  // a wgmma's width; a thread's places in a step
  static constexpr int AHEAD = STAGES - (STAGES - 1) / 2;     // of the first warpgroup, the steps that are on their way
  static constexpr int H_BIT = W::TAPS, D_BIT = H_BIT + H::TAPS;
  static constexpr uint32_t NO_TAP = 1u << 31;
  static constexpr bool PACKS = true;
  static_assert(D_BIT + D::TAPS < 32, "each tap of each axis has a bit");
  static_assert(STAGES >= 3 && BK % 8 == 0 && BN % WN == 0, "a step's taps are read while the one before it runs");

  // A place in K: its offset from a pixel's origin, and the bits of its taps.
  struct alignas(16) Places {
    Neighbours<int, 2> offsets[OWN / 2];
    Neighbours<uint32_t, 2> taps[OWN / 2];
  };
  struct alignas(128) Step {
    float weights[1 + SPLIT][OWN][BN][4];  // hi and lo, without a swizzle
    Places places[4];                      // for each lane of a quad
  };
  static constexpr int STEP_BYTES = sizeof(Step::weights) + sizeof(Step::places);
  struct Shared {
    Step steps[STAGES];
    // A warp's results, with its phases along the width in turns. The padding avoids bank conflicts.
    float sums[THREADS / 32][16 * W::PHASES][BN + 4];
    Mbarrier full[STAGES], empty[STAGES];
  };
  static constexpr int SHARED = sizeof(Shared);

  struct Job {
    Problem problem;
    const float *image, *filter;
    Step* packed;         // [slice][step]
    Points<RANK> pixels;  // of one phase
    Radix columns, slices, steps;
    int inputs, outputs;  // channels of a group
    int64_t blocks, pack_blocks;
  };

  // A phase that meets no tap still has one, all padding.
  static KFORGE_ANYWHERE int steps_of(int inputs, int phase) {
    const Point own = Window::phase_index(phase);
    return greatest((inputs * D::taps_of(own.d) * H::taps_of(own.h) * W::taps_of(own.w) + BK - 1) / BK, 1);
  }

  static KFORGE_ANYWHERE void derive(Job& job) {
    const int64_t *size = job.problem.result.size, groups = job.problem.groups;
    job.inputs = int(job.problem.image.size[1] / groups), job.outputs = int(size[1] / groups);
    job.pixels = Points<RANK>::of(size[0], ceil_div(size[2], D::PHASES), ceil_div(size[3], H::PHASES),
                                  ceil_div(size[4], W::PHASES));
    int steps = 0;
#pragma unroll
    for (int phase = 0; phase < Window::PHASES; phase++) steps += steps_of(job.inputs, phase);
    job.columns = Radix::of(ceil_div(job.outputs, BN)), job.slices = Radix::of(job.columns.value * groups);
    job.steps = Radix::of(steps);
  }

  static Job divide(Queue& queue, const Problem& problem, const float* image, const float* filter, int) {
    Job job = {problem, image, filter};
    derive(job);
    const int64_t slices = job.slices.value, tiles = ceil_div(job.pixels.count, BM);
    const int64_t sharing = least(greatest<int64_t>(Queue::multiprocessors() * BLOCKS / slices, 1), tiles);
    job.packed = queue.take<Step>(slices * job.steps.value);
    job.blocks = problem.checked(tiles * job.steps.value >> 30 > sharing ? UINT32_MAX : slices * sharing);
    job.pack_blocks = ceil_div(slices * job.steps.value * BN * BK, PACK_THREADS);
    return job;
  }

  static KFORGE_DEVICE void pack(const Job& job) {
    int64_t index = int64_t(blockIdx.x) * PACK_THREADS + threadIdx.x;
    const int k = index % BK, n = index / BK % BN;
    index /= BK * BN;
    Step& to = job.packed[index];
    int step = int(job.steps.take(index)), phase = 0;
    const int output = int(job.columns.take(index)) * BN + n;
    await_earlier();
    if (index >= job.problem.groups) return;
    while (step >= steps_of(job.inputs, phase)) step -= steps_of(job.inputs, phase++);

    Term term = {};
    const bool found = find(job, phase, step * BK + k, term);
    const float weight = found && output < job.outputs ? weight_of(job, index, output, term) : 0;
    uint32_t hi, lo;
    split(weight, hi, lo);
    to.weights[0][k / 4][n][k % 4] = __uint_as_float(hi);
    if (SPLIT) to.weights[SPLIT][k / 4][n][k % 4] = __uint_as_float(lo);
    if (n > 0) return;
    to.places[k % 4].offsets[k / 8].at[k / 4 % 2] = found ? offset_of(job, term) : 0;
    to.places[k % 4].taps[k / 8].at[k / 4 % 2] = found ? bits_of(term) : NO_TAP;
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Job& job, const Epilogue& epilogue) {
    extern __shared__ __align__(128) unsigned char wgmma_conv_shared[];
    Shared& shared = *reinterpret_cast<Shared*>(wgmma_conv_shared);
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

    // This block's slice, and its tiles
    unsigned first_tile = blockIdx.x, sharing = gridDim.x, group = job.slices.take(first_tile);
    job.slices.take(sharing);
    const Step* packed = job.packed + group * job.steps.value;
    const int column = int(job.columns.take(group)) * BN;
    const unsigned tiles = unsigned(ceil_div(ceil_div(job.pixels.count, BM) - first_tile, sharing));
    const auto first_pixel = [&](unsigned tile) { return (first_tile + int64_t(tile) * sharing) * BM + warp * 16; };

    // The ring. Steps that all fit stay there
    const bool stay = job.steps.value <= STAGES;
    const unsigned turns = tiles * unsigned(job.steps.value);
    const auto stage_of = [&](unsigned turn) { return stay ? job.steps.take(turn) : turn % STAGES; };
    const auto fill = [&](unsigned turn) {
      const unsigned stage = turn % STAGES;
      shared.empty[stage].wait(turn / STAGES % 2 ^ 1);
      if (elect_one()) {
        shared.full[stage].arrive_expect_tx(STEP_BYTES);
        bulk_load(shared.steps + stage, packed + job.steps.take(turn), STEP_BYTES, shared.full[stage]);
      }
    };
    if (threadIdx.x < STAGES) {
      shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(THREADS);
      fence_proxy_async();
    }
    __syncthreads();
    await_earlier();
    if (warp == 0)
      for (unsigned turn = 0; turn < (stay ? job.steps.value : AHEAD); turn++) fill(turn);

    // A thread's part of the left operand, as a wgmma takes it: two pixels at each of its places
    Row rows[2];
    float inputs[OWN][2];
    const auto move_to = [&](unsigned tile) {
#pragma unroll
      for (int i = 0; i < 2; i++) rows[i] = row_of(job, group, first_pixel(tile) + lane / 4 + 8 * i);
    };
    const bool is_unpadded = Window::is_unpadded(job.problem.image, job.problem.result);
    const auto load = [&](unsigned turn) {
      shared.full[stage_of(turn)].wait(stay ? 0 : turn / STAGES % 2);
      const Places& places = shared.steps[stage_of(turn)].places[lane % 4];
#pragma unroll
      for (int pair = 0; pair < OWN / 2; pair++) {
        const auto offsets = places.offsets[pair];
        const auto taps = places.taps[pair];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const Row& row = rows[i % 2];
          const bool is_inside = is_unpadded || !(row.outside & taps.at[i / 2]);
          inputs[2 * pair + i / 2][i % 2] = is_inside ? row.origin[offsets.at[i / 2]] : 0;
        }
      }
    };
    move_to(0);
    load(0);

#pragma unroll 1
    for (unsigned tile = 0, turn = 0; tile < tiles; tile++) {
#pragma unroll 1
      for (int phase = 0; phase < Window::PHASES; phase++) {
        // Mainloop. Tensor cores truncate as they add, so each step's sum begins afresh, with its small terms
        float acc[BN / 2] = {};
#pragma unroll 1
        for (int left = steps_of(job.inputs, phase); left > 0; left--, turn++) {
          if (left == 1 && phase == Window::PHASES - 1) move_to(tile + 1);
          uint32_t hi[BK / 8][4], lo[BK / 8][4];
#pragma unroll
          for (int i = 0; i < BK / 2; i++) split(inputs[i / 2][i % 2], hi[i / 4][i % 4], lo[i / 4][i % 4]);
          const unsigned stage = stage_of(turn);
          const uint64_t weights = make_descriptor(shared_address(shared.steps + stage), BN * 16, 128, false);
#pragma unroll
          for (int n = 0; n < BN; n += WN) {
            float partial[WN / 2];
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < (SPLIT ? 3 : 1) * BK / 8; i++) {  // lo * hi, hi * lo and hi * hi
              const int k = i % (BK / 8), term = SPLIT ? i / (BK / 8) : 2;
              const uint64_t right = advance_descriptor<true>(weights, (((term == 1) * OWN + 2 * k) * BN + n) * 16, 0);
              wgmma_rs<float, WN, true>(partial, term == 0 ? lo[k] : hi[k], right, i > 0);
            }
            wgmma_commit();
            if (n == 0 && turn + 1 < turns) load(turn + 1);
            if (n == 0 && !stay && warp == 0 && turn + AHEAD < turns) fill(turn + AHEAD);
            __syncwarp();
            wgmma_wait<0>();
            fence_registers(partial);
#pragma unroll
            for (int i = 0; i < WN / 2; i++) acc[n / 2 + i] += partial[i];
          }
          if (!stay) shared.empty[stage].arrive();  // every lane, or racecheck sees no order for the others' reads
        }

        // Epilogue
        auto& sums = shared.sums[warp];
#pragma unroll
        for (int i = 0; i < BN / 2; i += 2) {
          float* row = sums[(lane / 4 + i / 2 % 2 * 8) * W::PHASES + phase % W::PHASES];
          *reinterpret_cast<float2*>(row + i / 4 * 8 + lane % 4 * 2) = {acc[i], acc[i + 1]};
        }
        if ((phase + 1) % W::PHASES) continue;
        __syncwarp();
        finish(job, epilogue, sums, group, column, first_pixel(tile), phase + 1 - W::PHASES);
        __syncwarp();
      }
    }
  }

 private:
  struct Term { int channel, d, h, w; };  // of the filter

  // A pixel's place in the image, and a bit for each tap that misses the image.
  struct Row {
    const float* origin;
    uint32_t outside;
  };

  static KFORGE_DEVICE void split(float value, uint32_t& hi, uint32_t& lo) {
    if constexpr (SPLIT) split_tf32(__float_as_uint(value), hi, lo);
    else asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(hi) : "f"(value));
  }

  // The term at place k of a phase's K, if that is no padding.
  static KFORGE_DEVICE bool find(const Job& job, int phase, int k, Term& term) {
    const Point own = Window::phase_index(phase);
    const Phase d = D::phase(own.d), h = H::phase(own.h), w = W::phase(own.w);
    if (k >= job.inputs * d.taps * h.taps * w.taps) return false;
    const int row = k / w.taps, plane = row / h.taps;
    term = {plane / d.taps, d.first_tap + plane % d.taps * D::TAP_STEP, h.first_tap + row % h.taps * H::TAP_STEP,
            w.first_tap + k % w.taps * W::TAP_STEP};
    return true;
  }
  static KFORGE_DEVICE float weight_of(const Job& job, int64_t group, int output, const Term& term) {
    return job.filter[Window::weight(job.problem, group, output, term.channel, term.d, term.h, term.w)];
  }
  static KFORGE_DEVICE int offset_of(const Job& job, const Term& term) {
    return int(job.problem.image.offset(0, term.channel, D::shift(term.d), H::shift(term.h), W::shift(term.w)));
  }
  static KFORGE_DEVICE uint32_t bits_of(const Term& term) {
    return 1 << term.w | 1 << (H_BIT + term.h) | 1 << (D_BIT + term.d);
  }

  // Past the end, the last pixel is taken again.
  static KFORGE_DEVICE Row row_of(const Job& job, int64_t group, int64_t pixel) {
    const Tensor& image = job.problem.image;
    const Point at = job.pixels[least(pixel, job.pixels.count - 1)];
    const int d = at.d * D::INPUT_STEP, h = at.h * H::INPUT_STEP, w = at.w * W::INPUT_STEP;
    uint32_t outside = NO_TAP;
#pragma unroll
    for (int tap = 0; tap < D::TAPS; tap++) outside |= !image.has(2, d + D::shift(tap)) << (D_BIT + tap);
#pragma unroll
    for (int tap = 0; tap < H::TAPS; tap++) outside |= !image.has(3, h + H::shift(tap)) << (H_BIT + tap);
#pragma unroll
    for (int tap = 0; tap < W::TAPS; tap++) outside |= !image.has(4, w + W::shift(tap)) << tap;
    return {job.image + image.offset(at.n, group * job.inputs, d, h, w), outside};
  }

  // An infinity becomes NaN where it is split, or meets the padding of K. This rare path stops at a true NaN.
  static KFORGE_DEVICE float sum_with_fmas(const Job& job, int64_t group, int output, int64_t pixel, int phase) {
    const Row row = row_of(job, group, pixel);
    float sum = 0;
    Term term;
#pragma unroll 1
    for (int k = 0; sum == sum && find(job, phase, k, term); k++) {
      const float input = row.outside & bits_of(term) ? 0 : row.origin[offset_of(job, term)];
      sum = fmaf(input, weight_of(job, group, output, term), sum);
    }
    return sum;
  }

  // A warp's results of the phases from `first_phase` on. Its lanes take neighbouring pixels, or if there are only 16,
  // its halves take different channels.
  template <class Epilogue>
  static KFORGE_DEVICE void finish(const Job& job, const Epilogue& epilogue, float (&sums)[16 * W::PHASES][BN + 4],
                                   int64_t group, int column, int64_t first_pixel, int first_phase) {
    constexpr int BATCH = 8, LANES = W::PHASES > 1 ? 32 : 16;
    const Tensor& result = job.problem.result;
    const int count = job.outputs % BN ? least(job.outputs - column, BN) : BN;
    const int64_t first_channel = group * job.outputs + column;
#pragma unroll 1
    for (int row = threadIdx.x % LANES; row < 16 * W::PHASES; row += LANES) {
      const int64_t pixel = first_pixel + row / W::PHASES;
      const int phase = first_phase + row % W::PHASES;
      const Point in_phase = job.pixels[pixel], own = Window::phase_index(phase);
      const int d = in_phase.d * D::PHASES + own.d, h = in_phase.h * H::PHASES + own.h;
      const int w = in_phase.w * W::PHASES + own.w;
      if (pixel >= job.pixels.count || !result.has(2, d) || !result.has(3, h) || !result.has(4, w)) continue;
      const int64_t corner = result.offset(in_phase.n, first_channel, d, h, w);
#pragma unroll 1
      for (int first = threadIdx.x % 32 / LANES * BATCH; first < count; first += 32 / LANES * BATCH) {
        auto totals = *reinterpret_cast<const Neighbours<float, BATCH>*>(sums[row] + first);
        recompute_nans<BATCH>(totals.at, [&](int i) {
          return first + i < count ? sum_with_fmas(job, group, column + first + i, pixel, phase) : 0;
        });
        typename Epilogue::Results results[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          const int k = job.outputs % BATCH ? least(first + i, count - 1) : first + i;
          const Element element = {corner + k * result.stride[1], {in_phase.n, first_channel + k, d, h, w}};
          results[i] = epilogue.compute(element, totals.at[i]);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          if (job.outputs % BATCH == 0 || first + i < count)
            epilogue.template store<1>(corner + (first + i) * result.stride[1], results + i);
      }
    }
  }
};

}  // namespace kforge::conv
