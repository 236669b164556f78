// The host's side of a pass: it hands out the workspace, launches kernels, and forks and joins side streams.
#pragma once

#include "numbers.cuh"

namespace kforge {

// A queue made without arguments launches nothing and only adds up what is taken from it. So the code that uses the
// workspace is also the code that sizes it.
class Queue {
 public:
  static constexpr int LANES = 4;  // lane 0 is the caller's stream
  static constexpr int MARKS = 32;

  Queue() = default;
  Queue(void* workspace, cudaStream_t stream)
      : live_(true), workspace_(static_cast<char*>(workspace)), main_(stream), stream_(stream) {}

  bool live() const { return live_; }
  size_t bytes_taken() const { return taken_; }

  template <class T>
  T* take(int64_t count) {
    T* first = live_ ? reinterpret_cast<T*>(workspace_ + taken_) : nullptr;
    taken_ += ceil_div(count * sizeof(T), 256) * 256;
    return first;
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, int shared, const Arguments&... arguments) {
    if (!live_ || blocks == 0) return;
    if (shared > 48 * 1024) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    kernel<<<unsigned(blocks), threads, shared, stream_>>>(arguments...);
  }

  // ---- Side streams

  void fork(int lanes) {
    lanes_ = lanes;
    const cudaEvent_t start = mark();
    for (int lane = 1; lane < lanes_; lane++) on(lane).wait(start);
  }

  // Later work goes to this lane.
  Queue& on(int lane) {
    if (live_) stream_ = lane ? sides().streams[lane - 1] : main_;
    return *this;
  }

  // The end of this lane's work so far, for another lane to wait for.
  cudaEvent_t mark() {
    if (!live_) return nullptr;
    const cudaEvent_t event = sides().events[marks_++ % MARKS];
    cudaEventRecord(event, stream_);
    return event;
  }

  void wait(cudaEvent_t mark) {
    if (live_) cudaStreamWaitEvent(stream_, mark, 0);
  }

  void join() {
    for (int lane = 1; lane < lanes_; lane++) {
      const cudaEvent_t end = on(lane).mark();
      on(0).wait(end);
    }
  }

 private:
  struct Sides {
    bool made;
    cudaStream_t streams[LANES - 1];
    cudaEvent_t events[MARKS];
  };

  // Streams and events belong to one device.
  static Sides& sides() {
    static Sides devices[64];
    int device = 0;
    cudaGetDevice(&device);
    Sides& sides = devices[device];
    if (!sides.made) {
      for (cudaStream_t& stream : sides.streams) cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
      for (cudaEvent_t& event : sides.events) cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
      sides.made = true;
    }
    return sides;
  }

  bool live_ = false;
  char* workspace_ = nullptr;
  cudaStream_t main_ = nullptr, stream_ = nullptr;
  size_t taken_ = 0;
  int lanes_ = 1, marks_ = 0;
};

}  // namespace kforge
