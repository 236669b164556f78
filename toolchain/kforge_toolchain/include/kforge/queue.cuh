// The host side of a kernel file. `Queue` allocates from the workspace, launches kernels, and forks and joins streams.
#pragma once

#include "kforge/numbers.cuh"

// Host code is not timed, so it is compiled for a short build and not for speed.
#define KFORGE_HOST __attribute__((cold, noinline))

namespace kforge {

// The device side of programmatic dependent launch (PDL): waits for the earlier kernels, and lets the next one launch.
// After `Queue::chain`, every kernel must call it before it touches global memory. Without PDL it does nothing.
KFORGE_DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// `blocks` must be a multiple of `cluster`. Clusters of more than one block need sm_90. `shared` is dynamic, in bytes.
struct Grid {
  int64_t blocks;
  int threads, shared, cluster = 1;
};

// A default-constructed queue launches nothing and only counts what `take` asks for. So one function serves both
// `launch` and `workspace_bytes`.
class Queue {
 public:
  static constexpr int STREAMS = 4;  // stream 0 is the caller's
  static constexpr int EVENTS = 32;

  Queue() = default;
  Queue(void* workspace, cudaStream_t stream)
      : live_(true), workspace_(static_cast<char*>(workspace)), main_(stream), stream_(stream) {}

  bool live() const { return live_; }
  size_t bytes_taken() const { return greatest(taken_, high_water_); }

  // Uninitialized workspace, aligned to 256 bytes.
  template <class T>
  T* take(int64_t count) {
    T* first = live_ ? reinterpret_cast<T*>(workspace_ + taken_) : nullptr;
    last_ = taken_;
    taken_ += ceil_div(count * sizeof(T), 256) * 256;
    return first;
  }

  // The workspace of the last `take` again, made larger if need be, for a value that is not live at the same time.
  template <class T>
  T* retake(int64_t count) {
    const size_t end = taken_;
    taken_ = last_;
    T* first = take<T>(count);
    taken_ = greatest(taken_, end);
    return first;
  }

  // Later `take`s start at this offset, a multiple of 256, and so reuse what lies past it. `bytes_taken` does not fall.
  void rewind(size_t offset) { high_water_ = bytes_taken(), taken_ = offset; }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared, const Arguments&... arguments) {
    launch(kernel, Grid{blocks, threads, shared}, arguments...);
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
    if (!live_ || grid.blocks == 0) return;
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure((const void*)kernel, grid, pdl_ && follows_kernel_, attributes);
    cudaLaunchKernelEx(&config, kernel, arguments...);
    follows_kernel_ = true;
  }

  // Turns on PDL for later launches, on sm_90 and up: a kernel may start while the previous one still runs, which hides
  // its launch latency.
  void chain() {
#ifdef __CUDA_ARCH_LIST__  // a newer GPU may run code that was compiled for an older one, and so awaits nothing
    constexpr int TARGETS[] = {__CUDA_ARCH_LIST__};  // in rising order
    if (TARGETS[0] < 900) return;
#endif
    pdl_ = true;
  }

  static int multiprocessors() {
    int device = 0, count = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
    return count;
  }

  // How many blocks are resident at once, with `each` on an SM. A cluster must fit in one GPC, so clusters can leave
  // SMs unused.
  template <class... Parameters>
  int64_t resident(void (*kernel)(Parameters...), const Grid& grid, int each) const {
    if (grid.cluster == 1) return multiprocessors() * each;
    int count = multiprocessors();
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure((const void*)kernel, grid, false, attributes);
    cudaOccupancyMaxActiveClusters(&count, kernel, &config);
    return greatest(count, 1) * grid.cluster;
  }

  // Dynamic shared memory for a short kernel to request and not use, on top of its `fixed` bytes. Under PDL its blocks
  // would otherwise crowd onto the first SMs that fall free, and share those SMs' bandwidth to L2.
  int to_spread(int64_t blocks, int fixed) const {
    int device = 0, count = 0, room = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    const int bytes = room / int(ceil_div(blocks, count)) - fixed - 2048;
    return pdl_ && bytes > 48 * 1024 ? bytes : 0;
  }

  // ---- Side streams

  KFORGE_HOST void fork(int count) {
    forked_ = count;
    const cudaEvent_t start = mark();
    for (int index = 1; index < forked_; index++) on(index).wait(start);
  }

  // Sends later launches to this stream.
  KFORGE_HOST Queue& on(int index) {
    if (live_) stream_ = index ? pool().streams[index - 1] : main_;
    follows_kernel_ = false;
    return *this;
  }

  // Records an event on the current stream, for another stream to `wait` for.
  KFORGE_HOST cudaEvent_t mark() {
    if (!live_) return nullptr;
    const cudaEvent_t event = pool().events[recorded_++ % EVENTS];
    cudaEventRecord(event, stream_);
    return event;
  }

  void wait(cudaEvent_t event) {
    if (live_) cudaStreamWaitEvent(stream_, event, 0);
    follows_kernel_ = false;
  }

  KFORGE_HOST void join() {
    for (int index = 1; index < forked_; index++) {
      const cudaEvent_t end = on(index).mark();
      on(0).wait(end);
    }
  }

 private:
  KFORGE_HOST cudaLaunchConfig_t configure(const void* kernel, const Grid& grid, bool pdl,
                                           cudaLaunchAttribute (&attributes)[2]) const {
    if (grid.shared > 48 * 1024) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared);
    unsigned count = 0;
    if (grid.cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
    }
    cudaFuncAttributes built = {};
    if (pdl) cudaFuncGetAttributes(&built, kernel);
    if (built.ptxVersion >= 90) {  // built for an older target, `await_earlier` would not wait
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    return {dim3(unsigned(grid.blocks)), dim3(grid.threads), size_t(grid.shared), stream_, attributes, count};
  }

  struct StreamPool {
    bool made;
    cudaStream_t streams[STREAMS - 1];
    cudaEvent_t events[EVENTS];
  };

  // Streams and events belong to one device.
  KFORGE_HOST static StreamPool& pool() {
    static StreamPool devices[64];
    int device = 0;
    cudaGetDevice(&device);
    StreamPool& pool = devices[device];
    if (!pool.made) {
      for (cudaStream_t& stream : pool.streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
      for (cudaEvent_t& event : pool.events) cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
      pool.made = true;
    }
    return pool;
  }

  bool live_ = false, pdl_ = false, follows_kernel_ = false;
  char* workspace_ = nullptr;
  cudaStream_t main_ = nullptr, stream_ = nullptr;
  size_t last_ = 0, taken_ = 0, high_water_ = 0;
  int forked_ = 1, recorded_ = 0;
};

}  // namespace kforge
