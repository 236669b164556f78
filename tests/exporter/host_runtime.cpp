// The few CUDA calls that an export's own code makes. Nothing is enqueued: they keep a log and the state of captures.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace {
std::mutex lock;
std::map<void*, unsigned long long> captures;  // of streams and events
std::string log;
size_t handles = 100;
thread_local int device = getenv("HOST_CONTEXT") ? atoi(getenv("HOST_CONTEXT")) : 0;  // as host_driver.c made current
thread_local cudaError_t pending;

template <class Handle>
cudaError_t make(Handle* handle) {
  std::lock_guard<std::mutex> held(lock);
  *handle = reinterpret_cast<Handle>(++handles);
  return cudaSuccess;
}

cudaError_t pass(const char* what, cudaStream_t stream, void* from, void* to) {
  std::lock_guard<std::mutex> held(lock);
  if (what[0] == 'r' || captures[from]) captures[to] = captures[from];
  log += std::string(what) + " " + std::to_string(reinterpret_cast<size_t>(stream)) + ",";
  return cudaSuccess;
}
}  // namespace

extern "C" {
void host_use(int id) { device = id; }
void host_fail() { pending = cudaErrorInvalidConfiguration; }
void host_launch(cudaStream_t stream) { pass("launch", stream, stream, stream); }
void host_begin(size_t stream) { captures[reinterpret_cast<void*>(stream)] = ++handles; }
void host_end() { captures.clear(); }
const char* host_log() {
  static std::string taken;
  taken = log;
  log.clear();
  return taken.c_str();
}
}

// GPUs 0 and 1 are sm_90, and GPU 2 is sm_80.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int id) {
  *value = attribute == cudaDevAttrComputeCapabilityMinor ? 0 : id == 2 ? 8 : 9;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* id) { return *id = device, cudaSuccess; }
cudaError_t cudaGetLastError() {
  const cudaError_t error = pending;
  pending = cudaSuccess;
  return error;
}
const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return make(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return make(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return pass("record", stream, stream, event); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t stream, unsigned) {
  return pass("node record", stream, stream, stream);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return flags ? pass("node wait", stream, stream, stream) : pass("wait", stream, event, stream);
}
// The export's own kernel, whose one argument is a struct of up to 1 KiB. Each block is one thread: see host_device.h.
thread_local uint3 gridDim, blockIdx;
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3, void** arguments, size_t, cudaStream_t) {
  struct Argument {
    char bytes[1024];
  };
  gridDim.x = grid.x;
  for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
    reinterpret_cast<void (*)(Argument)>(kernel)(*static_cast<Argument*>(arguments[0]));
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t*, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  std::lock_guard<std::mutex> held(lock);
  *id = captures[stream];
  *status = *id ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
