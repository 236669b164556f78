// Streams and events, recorded as CUDA's stream capture records them, and the replay of the result.
#include <unwind.h>

#include <algorithm>
#include <functional>
#include <memory>

#include "internal.h"

namespace kfemu {
namespace {

// The operations that come before some point, as a flag for each. Those past its end do not.
using Past = std::vector<bool>;

struct Operation {
  Past past;
  std::function<void()> run;
};

struct Graph {
  const void* library;
  std::vector<Operation> operations;
};

// A stream or an event. It is part of a capture only if it has that capture's number.
struct Timeline {
  unsigned capture;
  Past past;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

std::unique_ptr<Graph> graph;  // the one being captured
unsigned capture_number;
Timeline origin;
std::vector<Configuration> configurations;  // a stack, as a launch's arguments may launch too

bool is_captured(const Timeline& timeline) { return graph && timeline.capture == capture_number; }

Timeline& timeline_of(cudaStream_t stream) {
  if (stream == cudaStreamLegacy && graph) fail(FAULT, "cudaStreamLegacy cannot be used while `launch` is captured");
  return uintptr_t(stream) <= uintptr_t(cudaStreamPerThread) ? origin : *reinterpret_cast<Timeline*>(stream);
}

Timeline& timeline_of(cudaEvent_t event) { return *reinterpret_cast<Timeline*>(event); }

template <class Handle>
cudaError_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new Timeline{});
  return cudaSuccess;
}

cudaError_t record(cudaStream_t stream, std::function<void()> run) {
  Timeline& timeline = timeline_of(stream);
  if (!is_captured(timeline)) return cudaSuccess;
  graph->operations.push_back({timeline.past, std::move(run)});
  timeline.past.resize(graph->operations.size());
  timeline.past.back() = true;
  return cudaSuccess;
}

cudaError_t synchronise(const Timeline& timeline, const char* call) {
  if (is_captured(timeline))
    fail(FAULT, "`launch` calls %s, but may only enqueue work: it is captured as a graph", call);
  return cudaSuccess;
}

void check_configuration(const Kernel& kernel, const Configuration& asked, const Function& function) {
  const dim3 grid = asked.grid, block = asked.block;
  const size_t threads = size_t(block.x) * block.y * block.z;
  if (!threads || threads > 1024 || block.x > 1024 || block.y > 1024 || block.z > 64)
    fail(FAULT,
         "kernel %s: invalid launch configuration: a block of (%u, %u, %u) threads. It may have 1 to 1024, "
         "and at most 64 along z",
         kernel.name, block.x, block.y, block.z);
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
    fail(FAULT,
         "kernel %s: invalid launch configuration: a grid of (%u, %u, %u) blocks. None may be 0, "
         "and y and z at most 65535",
         kernel.name, grid.x, grid.y, grid.z);
  if (kernel.max_threads && threads > kernel.max_threads)  // a query of the limit cannot see the bounds
    fail(function.limits_were_asked ? UNSUPPORTED : FAULT,
         "kernel %s: launched with %zu threads a block, over its __launch_bounds__ of %u", kernel.name, threads,
         kernel.max_threads);
  const size_t allowed = function.dynamic_bytes < 0 ? DEFAULT_SHARED_BYTES : function.dynamic_bytes;
  if (asked.shared_bytes > allowed)
    fail(FAULT,
         "kernel %s: launched with %zu bytes of dynamic shared memory, over its limit of %zu. "
         "cudaFuncAttributeMaxDynamicSharedMemorySize raises that, up to %d",
         kernel.name, asked.shared_bytes, allowed, device.shared_bytes_per_block);
}

// Of the operations that are free to run, the first one; reversed, the last one.
void replay(const Graph& recorded) {
  const size_t count = recorded.operations.size();
  std::vector<size_t> blockers;
  for (const Operation& each : recorded.operations)
    blockers.push_back(std::count(each.past.begin(), each.past.end(), true));
  for (size_t done = 0; done < count; done++) {
    size_t next = reversed ? count - 1 : 0;
    while (blockers[next]) reversed ? next-- : next++;
    recorded.operations[next].run();
    blockers[next] = SIZE_MAX;
    for (size_t later = next + 1; later < count; later++)
      if (const Past& past = recorded.operations[later].past; next < past.size() && past[next]) blockers[later]--;
  }
}

}  // namespace

void configure(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
}

// A dependent launch may start early but need not, so its attribute changes nothing.
void configure_extended(const cudaLaunchConfig_t& config) {
  for (unsigned i = 0; i < config.numAttrs; i++) {
    const auto& [id, value] = std::pair(config.attrs[i].id, config.attrs[i].val);
    if (id == cudaLaunchAttributeCooperative && value.cooperative)
      fail(UNSUPPORTED, "the emulator does not run cooperative launches");
    if (id == cudaLaunchAttributeClusterDimension && value.clusterDim.x * value.clusterDim.y * value.clusterDim.z > 1)
      fail(UNSUPPORTED, "the emulator does not run clusters");
    if (id == cudaLaunchAttributeProgrammaticEvent || id == cudaLaunchAttributeLaunchCompletionEvent ||
        id == cudaLaunchAttributeAccessPolicyWindow)
      fail(UNSUPPORTED, "the emulator does not run launches with events or access policies attached");
  }
  configure(config.gridDim, config.blockDim, config.dynamicSmemBytes, config.stream);
}

void enqueue(const Kernel& kernel) {
  const Configuration asked = configurations.back();
  configurations.pop_back();
  if (!graph) return;
  // Attributes are set by a kernel's address, and the kernel is the function that called this one.
  const Function& function = function_at(_Unwind_FindEnclosingFunction(KFEMU_CALLER));
  check_configuration(kernel, asked, function);
  const size_t limit = function.dynamic_bytes < 0 ? DEFAULT_SHARED_BYTES : device.shared_bytes_per_block;
  const char* body = static_cast<const char*>(kernel.body);
  record(asked.stream, [launch = Launch{kernel, asked.grid, asked.block, asked.shared_bytes, limit},
                        copy = std::vector<char>(body, body + kernel.body_bytes)]() mutable {
    launch.kernel.body = copy.data();
    run_kernel(launch);
  });
}

extern "C" {

// ---- For Python

KFEMU_FOR_PYTHON Graph* kfemu_capture(Report* report, void (*call_launch)(void*), void* arguments) {
  graph.reset(new Graph{reinterpret_cast<const void*>(call_launch), {}});
  origin = {++capture_number, {}};
  configurations.clear();
  guarded(*report, graph->library, call_launch, arguments);
  if (!report->ending && size_t(std::count(origin.past.begin(), origin.past.end(), true)) < graph->operations.size()) {
    report->ending = FAULT;
    std::strcpy(report->message,
                "work on a side stream is never joined: record an event after it, and make `stream` "
                "wait for that event");
  }
  if (report->ending) graph.reset();
  return graph.release();
}

KFEMU_FOR_PYTHON size_t kfemu_size(const Graph* recorded) { return recorded->operations.size(); }

KFEMU_FOR_PYTHON void kfemu_replay(Report* report, Graph* recorded, int order, size_t blocks) {
  reversed = order % 2, blocks_left = blocks;
  guarded(*report, recorded->library, [](void* each) { replay(*static_cast<Graph*>(each)); }, recorded);
}

KFEMU_FOR_PYTHON void kfemu_free(Graph* recorded) { delete recorded; }

// ---- Streams and events

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (Timeline* timeline = &timeline_of(stream); timeline != &origin) delete timeline;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &timeline_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  timeline_of(event) = timeline_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Timeline &waiter = timeline_of(stream), &awaited = timeline_of(event);
  if (!is_captured(awaited)) return cudaSuccess;
  if (!is_captured(waiter)) waiter = {capture_number, {}};
  waiter.past.resize(graph->operations.size());
  for (size_t i = 0; i < awaited.past.size(); i++) waiter.past[i] = waiter.past[i] || awaited.past[i];
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(timeline_of(stream)) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return synchronise(origin, __func__); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronise(timeline_of(stream), __func__); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return synchronise(timeline_of(stream), __func__); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronise(timeline_of(event), __func__); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return synchronise(timeline_of(event), __func__); }

// ---- Memsets and copies

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream) {
  if (!width || !height) return cudaSuccess;
  return record(stream, [=] {
    for (size_t row = 0; row < height; row++) std::memset(static_cast<char*>(to) + row * pitch, value, width);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, nullptr); }

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToDevice && kind != cudaMemcpyDefault && graph)
    fail(UNSUPPORTED, "the emulator does not run copies to or from the host");
  if (!width || !height) return cudaSuccess;
  return record(stream, [=] {
    for (size_t row = 0; row < height; row++)
      std::memmove(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost) synchronise(origin, "cudaMemcpy to the host");
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

}  // extern "C"
}  // namespace kfemu
