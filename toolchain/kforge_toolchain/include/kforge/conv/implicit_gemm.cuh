// A convolution, or a transposed one, as a GEMM for each group and phase: pixels by output channels, over taps and
// input channels. The left operand is never in memory. Each pixel has an offset, and a bit for each tap of each axis
// that lies inside the image, so a copy in the mainloop costs one addition and one test.
//
// With GATHER, floats of a planar image are copied one by one from where they lie. Any other image is `Chunked`.
#pragma once

#include "kforge/conv/tensor_cores.cuh"

namespace kforge::conv {

// With CHANNELS_LAST, which is the result's layout, the epilogue is a GEMM's. Otherwise it goes by element.
template <class Window, class Tiles, bool CHANNELS_LAST, bool GATHER, class Image, class Filter>
struct ImplicitGemm {
  using T = typename Tiles::Type;
  using D = typename Window::D;
  using H = typename Window::H;
  using W = typename Window::W;
  using Warp = typename Tiles::template Warp<!GATHER, true>;
  using Stage = typename Warp::Stage;
  static constexpr int BM = Tiles::BM, BN = Tiles::BN, BK = Tiles::BK, THREADS = Tiles::THREADS, BLOCKS = Tiles::BLOCKS;
  static constexpr int CHUNK = 16 / sizeof(T), RANK = Window::RANK;
  static constexpr int H_BIT = W::PHASE_TAPS, D_BIT = H_BIT + H::PHASE_TAPS, BITS = D_BIT + D::PHASE_TAPS;
  static constexpr bool PACKS = true;
  using Mask = std::conditional_t<(BITS < 32), uint32_t, uint64_t>;
  static_assert(BITS < 64, "one bit is never set, and stands for the padding of K");
  static_assert(!GATHER || (std::is_same_v<T, float> && std::is_same_v<Image, float> && THREADS % BM == 0));

  // A row of the left operand, and the pixel of the result that it makes; that is negative where there is none.
  struct Row {
    int64_t offset, result;
    Mask inside;
  };

  // The results pass through shared memory with the result's contiguous axis last. The padding avoids bank conflicts.
  static constexpr int PITCH = CHANNELS_LAST ? BN + 8 : BM + 4;
  static constexpr int RING = Tiles::STAGES * sizeof(Stage), OUTPUT = (CHANNELS_LAST ? BM : BN) * PITCH * 4;
  static constexpr int ROWS_AT = RING > OUTPUT ? RING : OUTPUT, SHARED = ROWS_AT + BM * sizeof(Row);

  struct Job {
    Problem problem;
    Chunked<T, Image> image;
    const Filter* filter;
    T* weights;  // [phase][group][output channel][k_size], where K is a phase's taps by padded channels
    Points<RANK> pixels;  // of one phase
    Radix columns, groups, channels;
    int inputs, outputs;  // channels of a group
    int64_t k_size, blocks, pack_blocks;
  };

  static KFORGE_ANYWHERE void derive(Job& job) {
    const int64_t *size = job.problem.result.size, groups = job.problem.groups;
    job.inputs = int(job.problem.image.size[1] / groups), job.outputs = int(size[1] / groups);
    if (GATHER) job.image.tensor = job.problem.image, job.image.channels = int(ceil_div(job.inputs, BK) * BK);
    else job.image.derive(job.problem.image, groups);
    job.k_size = ceil_div(int64_t(job.image.channels) * D::PHASE_TAPS * H::PHASE_TAPS * W::PHASE_TAPS, BK) * BK;
    job.pixels = Points<RANK>::of(size[0], ceil_div(size[2], D::PHASES), ceil_div(size[3], H::PHASES),
                                  ceil_div(size[4], W::PHASES));
    job.columns = Radix::of(ceil_div(job.outputs, BN)), job.groups = Radix::of(groups);
    job.channels = Radix::of(job.image.channels);
  }

  static Job divide(Queue& queue, const Problem& problem, const Image* image, const Filter* filter, int) {
    Job job = {problem, {reinterpret_cast<const T*>(image)}, filter};
    derive(job);
    if (!GATHER) job.image.take(queue, image, problem.image);
    const int64_t weights = Window::PHASES * problem.result.size[1] * job.k_size;
    const int64_t blocks = ceil_div(job.pixels.count, BM) * problem.groups * job.columns.value * Window::PHASES;
    job.weights = queue.take<T>(weights);
    job.blocks = problem.checked(job.k_size >> 30 ? UINT32_MAX : blocks);
    job.pack_blocks = job.image.pack_blocks + ceil_div(weights, PACK_THREADS);
    return job;
  }

  // One phase of all three axes.
  struct Taps {
    struct Term { int d, h, w, channel; };
    Point index;
    Phase d, h, w;
    unsigned over_h, over_w;  // 2^20 / taps, rounded up: exact as a divisor of numbers this small

    explicit KFORGE_DEVICE Taps(int phase)
        : index(Window::phase_index(phase)), d(D::phase(index.d)), h(H::phase(index.h)), w(W::phase(index.w)),
          over_h((1 << 20) / greatest(h.taps, 1) + 1), over_w((1 << 20) / greatest(w.taps, 1) + 1) {}

    KFORGE_DEVICE int count() const { return d.taps * h.taps * w.taps; }

    // The term at place k of K, if that is no padding.
    KFORGE_DEVICE bool find(const Job& job, unsigned k, Term& term) const {
      const unsigned channel = job.channels.take(k), tap = k, row = RANK > 1 ? tap * over_w >> 20 : 0;
      const unsigned depth = RANK > 2 ? row * over_h >> 20 : 0;
      term = {int(depth), int(row - depth * h.taps), int(tap - row * w.taps), int(channel)};
      return tap < unsigned(count());
    }

    // Where the first tap of a pixel lies, and where its result does
    KFORGE_DEVICE Point input(const Point& at) const {
      return {at.n, at.d * D::INPUT_STEP + d.first_input, at.h * H::INPUT_STEP + h.first_input,
              at.w * W::INPUT_STEP + w.first_input};
    }
    KFORGE_DEVICE Point output(const Point& at) const {
      return {at.n, at.d * D::PHASES + index.d, at.h * H::PHASES + index.h, at.w * W::PHASES + index.w};
    }
  };

  static KFORGE_DEVICE void pack(const Job& job) {
    await_earlier();
    if (!GATHER && blockIdx.x < job.image.pack_blocks)
      return job.image.pack(blockIdx.x, job.problem.image, job.problem.groups);
    const int64_t index = (blockIdx.x - job.image.pack_blocks) * PACK_THREADS + threadIdx.x, row = index / job.k_size;
    int64_t phase = row / job.outputs;
    const int64_t group = job.groups.take(phase);
    if (phase >= Window::PHASES) return;
    const Taps taps{int(phase)};
    typename Taps::Term term;
    float value = 0;
    if (taps.find(job, index % job.k_size, term) && term.channel < job.inputs)
      value = widen(job.filter[Window::weight(job.problem, group, row % job.outputs, term.channel,
                                              taps.d.first_tap + term.d * D::TAP_STEP,
                                              taps.h.first_tap + term.h * H::TAP_STEP,
                                              taps.w.first_tap + term.w * W::TAP_STEP)]);
    job.weights[index] = T(value);
  }

  template <class Epilogue>
  static KFORGE_DEVICE void run(const Job& job, const Epilogue& epilogue) {
    extern __shared__ __align__(128) unsigned char conv_shared[];
    Row* rows = reinterpret_cast<Row*>(conv_shared + ROWS_AT);
    const Tensor &image = job.image.tensor, &result = job.problem.result;

    // This block's tile. The phases of a tile run together, and so fill each sector of the result in L2
    const int phase = blockIdx.x % Window::PHASES;
    unsigned tile = blockIdx.x / Window::PHASES;
    const int column = int(job.columns.take(tile)) * BN;
    const int64_t group = job.groups.take(tile), first_pixel = int64_t(tile) * BM;
    const Taps taps(phase);
    for (int row = threadIdx.x; row < BM; row += THREADS) rows[row] = row_of(job, taps, group, first_pixel + row);
    __syncthreads();

    // A thread copies one chunk of K for several pixels, or with GATHER several channels of one pixel
    constexpr int ACROSS = GATHER ? BM : BK / CHUNK, DOWN = THREADS / ACROSS, OWN = GATHER ? 1 : BM / DOWN;
    const unsigned across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS % DOWN;
    const T* from[OWN];
    Mask inside[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      const Row& row = rows[GATHER ? across : down + i * DOWN];
      from[i] = job.image.data + row.offset, inside[i] = row.inside;
    }
    const T* weights = job.weights + (phase * job.problem.groups + group) * job.outputs * job.k_size;
    constexpr int CHUNKS = BK / CHUNK, LINES = THREADS / CHUNKS;
    const unsigned line = threadIdx.x / CHUNKS % LINES, chunk = threadIdx.x % CHUNKS * CHUNK;
    static_assert(LINES % 8 == 0, "a thread's lines have the same swizzle");
    const T* own_weights = weights + int64_t(column + line) * job.k_size + chunk;
    const int k_size = taps.count() * job.image.channels;
    await_earlier();

    // Mainloop
    Warp warp;
    warp.mainloop(reinterpret_cast<Stage*>(conv_shared), (k_size + BK - 1) / BK, [&](Stage& stage, int step) {
      int64_t offset;
      int channel;
      const Mask wanted = locate(job, taps, step * BK + (GATHER ? down : across * CHUNK), offset, channel);
      if constexpr (GATHER) {
        const bool is_inside = (inside[0] & wanted) == wanted;
        const T* source = from[0] + offset;
#pragma unroll
        for (int k = 0; k < BK; k += DOWN)  // lines that are four apart have the same swizzle
          cp_async<4>(stage.left.at(down + k % 4, across) + k / 4 * 4 * BM, source + k * image.stride[1],
                      is_inside && (job.inputs % BK == 0 || channel + k < job.inputs));
      } else {
#pragma unroll
        for (int i = 0; i < OWN; i++)
          cp_async_cached(stage.left.at(down, across * CHUNK) + i * DOWN * BK, from[i] + offset,
                          (inside[i] & wanted) == wanted);
      }
#pragma unroll
      for (int n = 0; n < BN; n += LINES) {
        if (BN < LINES && line >= BN) break;
        cp_async<16>(stage.right.at(line, chunk) + n * BK, own_weights + int64_t(n) * job.k_size + step * BK,
                     job.outputs % BN == 0 || column + int(line) + n < job.outputs);
      }
    });
    if constexpr (Tiles::SPLIT) {
      recompute_nans<Tiles::ACC>(warp.acc, [&](int i) {
        const Row row = rows[Warp::row(i)];
        const int k = column + Warp::column(i);
        float sum = 0;
#pragma unroll 1
        for (int at = 0; row.result >= 0 && k < job.outputs && at < k_size && sum == sum; at++) {
          int64_t offset;
          int channel;
          const Mask wanted = locate(job, taps, at, offset, channel);
          const bool is_inside = (row.inside & wanted) == wanted && channel < job.inputs;
          sum = fmaf(is_inside ? job.image.data[row.offset + offset] : 0, weights[int64_t(k) * job.k_size + at], sum);
        }
        return sum;
      });
    }

    // Epilogue. It reuses the stages' memory
    float* sums = reinterpret_cast<float*>(conv_shared);
#pragma unroll
    for (int i = 0; i < Tiles::ACC; i += 2) {
      if constexpr (CHANNELS_LAST) {
        *reinterpret_cast<float2*>(sums + Warp::row(i) * PITCH + Warp::column(i)) = {warp.acc[i], warp.acc[i + 1]};
      } else {
        sums[Warp::column(i) * PITCH + Warp::row(i)] = warp.acc[i];
        sums[Warp::column(i + 1) * PITCH + Warp::row(i)] = warp.acc[i + 1];
      }
    }
    __syncthreads();
    const int count = job.outputs % BN ? least(job.outputs - column, BN) : BN;
    const int64_t first_channel = group * job.outputs + column;
    if constexpr (CHANNELS_LAST) {
      constexpr int LANES = BN / SPAN, STEP = THREADS / LANES, BATCH = 2;
      const int left = threadIdx.x % LANES * SPAN;
      if (left >= count) return;
#pragma unroll 1
      for (int top = threadIdx.x / LANES; top < BM; top += BATCH * STEP) {
        Span at[BATCH];
        typename Epilogue::Inputs inputs[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          at[i] = {rows[top + i * STEP].result, first_channel + left, least(count - left, SPAN),
                   job.outputs % SPAN == 0};
          if (at[i].row >= 0) inputs[i] = epilogue.load(at[i]);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          const float4* own = reinterpret_cast<const float4*>(sums + (top + i * STEP) * PITCH + left);
          const float4 low = own[0], high = own[1];
          const Values<float> total = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
          if (at[i].row >= 0) epilogue.apply(at[i], total, inputs[i]);
        }
      }
    } else {
      constexpr int BATCH = 8, SIDE_BY_SIDE = THREADS > BM ? THREADS / BM : 1;
#pragma unroll 1
      for (int row = threadIdx.x % BM; row < BM; row += THREADS) {
        if (rows[row].result < 0) continue;
        const Point at = taps.output(job.pixels[first_pixel + row]);
        const int64_t corner = result.offset(at.n, first_channel, at.d, at.h, at.w);
#pragma unroll 1
        for (int first = threadIdx.x / BM * BATCH; first < count; first += SIDE_BY_SIDE * BATCH) {
          typename Epilogue::Results results[BATCH];
#pragma unroll
          for (int i = 0; i < BATCH; i++) {
            const int k = job.outputs % BATCH ? least(first + i, count - 1) : first + i;
            const Element element = {corner + k * result.stride[1], {at.n, first_channel + k, at.d, at.h, at.w}};
            results[i] = epilogue.compute(element, sums[(first + i) * PITCH + row]);
          }
#pragma unroll
          for (int i = 0; i < BATCH; i++)
            if (job.outputs % BATCH == 0 || first + i < count)
              epilogue.template store<1>(corner + (first + i) * result.stride[1], results + i);
        }
      }
    }
  }

 private:
  static KFORGE_DEVICE Row row_of(const Job& job, const Taps& taps, int64_t group, int64_t pixel) {
    const Tensor &image = job.image.tensor, &result = job.problem.result;
    const Point at = job.pixels[pixel], in = taps.input(at), out = taps.output(at);
    if (pixel >= job.pixels.count || !result.has(2, out.d) || !result.has(3, out.h) || !result.has(4, out.w))
      return {0, -1, 0};
    Mask inside = 0;
    for (int j = 0; j < D::PHASE_TAPS; j++) inside |= Mask(image.has(2, in.d + j * D::GAP)) << (D_BIT + j);
    for (int j = 0; j < H::PHASE_TAPS; j++) inside |= Mask(image.has(3, in.h + j * H::GAP)) << (H_BIT + j);
    for (int j = 0; j < W::PHASE_TAPS; j++) inside |= Mask(image.has(4, in.w + j * W::GAP)) << j;
    return {image.offset(in.n, group * (GATHER ? job.inputs : job.image.channels), in.d, in.h, in.w),
            ((out.n * result.size[2] + out.d) * result.size[3] + out.h) * result.size[4] + out.w, inside};
  }

  // Place k of K: its offset from a row's, its channel, and the bits that a row must have to reach it.
  static KFORGE_DEVICE Mask locate(const Job& job, const Taps& taps, unsigned k, int64_t& offset, int& channel) {
    const Tensor& image = job.image.tensor;
    typename Taps::Term term;
    const bool found = taps.find(job, k, term);
    channel = term.channel;
    offset = term.d * D::GAP * image.stride[2] + term.h * H::GAP * image.stride[3] +
             (GATHER ? term.w * W::GAP + channel * image.stride[1] : term.w * W::GAP * image.stride[4] + channel);
    return found ? Mask(1) << term.w | Mask(1) << (H_BIT + term.h) | Mask(1) << (D_BIT + term.d) : ~Mask(0);
  }
};

}  // namespace kforge::conv
