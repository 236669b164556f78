// A filter's gradient as a GEMM for each group: output channels by taps and input channels, over all pixels. Blocks
// split the pixels, and `Partials` adds their sums up.
#pragma once

#include "kforge/conv/tensor_cores.cuh"

namespace kforge::conv {

template <class Window, class Tiles, class Image, class Gradient>
struct WeightGradientGemm {
  using T = typename Tiles::Type;
  using D = typename Window::D;
  using H = typename Window::H;
  using W = typename Window::W;
  using Warp = typename Tiles::template Warp<false, false>;
  using Stage = typename Warp::Stage;
  static constexpr int BM = Tiles::BM, BN = Tiles::BN, BK = Tiles::BK, THREADS = Tiles::THREADS, BLOCKS = Tiles::BLOCKS;
  static constexpr int CHUNK = 16 / sizeof(T), RANK = Window::RANK, SHARED = Tiles::STAGES * sizeof(Stage);
  static constexpr bool PACKS = true;
  // Eight lanes copy 128 bytes of a pixel. A thread keeps its taps, and so finds few pixels a step.
  static constexpr int LANES = 8, DOWN = THREADS / LANES, RUN = LANES * CHUNK;
  static_assert(!Window::TRANSPOSED && BK % DOWN == 0 && BN % RUN == 0 && BM % RUN == 0);
  static_assert(DOWN % 8 == 0, "a thread's lines have the same swizzle, which moves a chunk only within its run");

  struct Job {
    Problem problem;
    Chunked<T, Image> image;
    Chunked<T, Gradient> gradient;
    Points<RANK> pixels;
    Radix rows, columns, groups, channels;
    Partials partials;
    int outputs, steps;  // channels of a group; of one split
    int64_t blocks, pack_blocks;
  };

  static KFORGE_ANYWHERE void derive(Job& job) {
    const int64_t *size = job.problem.other.size, groups = job.problem.groups;
    job.image.derive(job.problem.image, groups), job.gradient.derive(job.problem.other, groups);
    job.outputs = int(size[1] / groups);
    job.pixels = Points<RANK>::of(size[0], size[2], size[3], size[4]);
    job.rows = Radix::of(ceil_div(job.outputs, BM)), job.groups = Radix::of(groups);
    job.columns = Radix::of(ceil_div(int64_t(job.image.channels) * Window::TAPS, BN));
    job.channels = Radix::of(job.image.channels);
  }

  static Job divide(Queue& queue, const Problem& problem, const Image* image, const Gradient* gradient, int splits) {
    Job job = {problem};
    derive(job);
    job.image.take(queue, image, problem.image), job.gradient.take(queue, gradient, problem.other);
    const int64_t all = ceil_div(job.pixels.count, BK), tiles = job.rows.value * job.columns.value * problem.groups;
    job.steps = int(ceil_div(all, limit_splits(splits, tiles, all / 2)));
    job.partials = Partials::take(queue, problem.result, ceil_div(all, job.steps), job.image.channels);
    job.blocks = problem.checked(tiles * job.partials.count);
    job.pack_blocks = job.image.pack_blocks + job.gradient.pack_blocks;
    return job;
  }

  static KFORGE_DEVICE void pack(const Job& job) {
    await_earlier();
    if (blockIdx.x < job.image.pack_blocks) job.image.pack(blockIdx.x, job.problem.image, job.problem.groups);
    else job.gradient.pack(blockIdx.x - job.image.pack_blocks, job.problem.other, job.problem.groups);
  }

  // A column of the right operand: its place from a window's corner. One past the last lies in no image.
  struct Column {
    int d, h, w;
    int64_t offset;

    static KFORGE_DEVICE Column of(const Job& job, int64_t group, int64_t tap) {
      const int64_t channel = group * job.image.channels + job.channels.take(tap);
      if (tap >= Window::TAPS) return {0, 0, INT32_MIN, 0};
      const int d = int(tap) / W::TAPS / H::TAPS * D::DILATION - D::PAD;
      const int h = int(tap) / W::TAPS % H::TAPS * H::DILATION - H::PAD, w = int(tap) % W::TAPS * W::DILATION - W::PAD;
      return {d, h, w, job.image.tensor.offset(0, channel, d, h, w)};
    }
    KFORGE_DEVICE bool is_inside(const Tensor& image, const Point& corner) const {
      return (RANK < 3 || image.has(2, corner.d + d)) & (RANK < 2 || image.has(3, corner.h + h)) &
             image.has(4, corner.w + w);
    }
  };

  static KFORGE_DEVICE Point corner_of(const Job& job, int64_t pixel) {
    const Point at = job.pixels[pixel];
    return {at.n, at.d * D::STRIDE, at.h * H::STRIDE, at.w * W::STRIDE};
  }

  static KFORGE_DEVICE void run(const Job& job) {
    extern __shared__ __align__(128) unsigned char conv_shared[];
    const Tensor& image = job.image.tensor;
    unsigned split = blockIdx.x;
    const int64_t column = int64_t(job.columns.take(split)) * BN, row = job.rows.take(split) * BM;
    const int64_t group = job.groups.take(split), first = int64_t(split) * job.steps * BK;
    const int64_t end = least(first + int64_t(job.steps) * BK, job.pixels.count);
    const int64_t pitch = job.gradient.tensor.size[1], width = job.channels.value * Window::TAPS;
    const T* gradient = job.gradient.data + group * job.gradient.channels + row;

    const unsigned across = threadIdx.x % LANES * CHUNK, down = threadIdx.x / LANES % DOWN;
    Column columns[BN / RUN];
#pragma unroll
    for (int i = 0; i < BN / RUN; i++) columns[i] = Column::of(job, group, column + across + i * RUN);
    const int rows = job.outputs % BM ? int(least<int64_t>(job.outputs - row, BM)) : BM;
    await_earlier();

    // Mainloop
    Warp warp;
    warp.mainloop(reinterpret_cast<Stage*>(conv_shared), int(ceil_div(end - first, BK)), [&](Stage& stage, int step) {
#pragma unroll
      for (int line = 0; line < BK; line += DOWN) {
        const int64_t pixel = first + int64_t(step) * BK + down + line;
        const Point corner = corner_of(job, pixel);
        const T* from = job.image.data + image.offset(corner.n, 0, corner.d, corner.h, corner.w);
#pragma unroll
        for (int m = 0; m < BM; m += RUN)
          cp_async<16>(stage.left.at(down, across) + line * BM + m, gradient + pixel * pitch + across + m,
                       pixel < end && int(across) + m < rows);
#pragma unroll
        for (int i = 0; i < BN / RUN; i++)
          cp_async_cached(stage.right.at(down, across) + line * BN + i * RUN, from + columns[i].offset,
                          (pixel < end) & columns[i].is_inside(image, corner));
      }
    });
    if constexpr (Tiles::SPLIT) {
      recompute_nans<Tiles::ACC>(warp.acc, [&](int i) {
        const Column own = Column::of(job, group, column + Warp::column(i));
        float sum = 0;
#pragma unroll 1
        for (int64_t pixel = first; Warp::row(i) < rows && pixel < end && sum == sum; pixel++) {
          const Point at = corner_of(job, pixel);
          const float* from = job.image.data + image.offset(at.n, 0, at.d, at.h, at.w) + own.offset;
          sum = fmaf(own.is_inside(image, at) ? *from : 0, gradient[pixel * pitch + Warp::row(i)], sum);
        }
        return sum;
      });
    }

    float* to = job.partials.sums + split * job.partials.each + (group * job.outputs + row) * width + column;
#pragma unroll
    for (int i = 0; i < Tiles::ACC; i++)
      if (Warp::row(i) < rows && column + Warp::column(i) < width)
        to[Warp::row(i) * width + Warp::column(i)] = warp.acc[i];
  }
};

}  // namespace kforge::conv
