// Answers questions about the device and about kernels, and keeps their attributes.
#include <algorithm>
#include <map>
#include <utility>

#include "internal.h"

namespace kfemu {

Device device;

Function& function_at(const void* address) {
  static std::map<const void*, Function> functions;
  return functions[address];
}

namespace {

constexpr int RESERVED_SHARED = 1024, REGISTERS = 65536;

cudaError_t last_error;

bool is_large_chip() { return device.shared_bytes_per_block > 128 << 10; }
int reserved_shared() { return device.capability >= 80 ? RESERVED_SHARED : 0; }
int shared_per_multiprocessor() { return device.shared_bytes_per_block + reserved_shared(); }
int threads_per_multiprocessor() { return is_large_chip() ? 2048 : device.capability >= 80 ? 1536 : 1024; }
int blocks_per_multiprocessor() { return is_large_chip() ? 32 : 16; }

int attribute(cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrMultiProcessorCount: return device.multiprocessors;
    case cudaDevAttrComputeCapabilityMajor: return device.capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return device.capability % 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.shared_bytes_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_per_multiprocessor();
    case cudaDevAttrReservedSharedMemoryPerBlock: return reserved_shared();
    case cudaDevAttrMaxThreadsPerMultiProcessor: return threads_per_multiprocessor();
    case cudaDevAttrMaxBlocksPerMultiprocessor: return blocks_per_multiprocessor();
    case cudaDevAttrL2CacheSize: return device.l2_bytes;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrTotalConstantMemory: return 64 << 10;
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrUnifiedAddressing: return true;
    case cudaDevAttrClusterLaunch: return device.capability >= 90;
    default: return -1;
  }
}

// A tensor map's contents are opaque, and the instructions that would read them are not run.
int encode_tensor_map() { return 0; }

}  // namespace

extern "C" {

KFEMU_FOR_PYTHON void kfemu_set_device(const Device* described) { device = *described; }

// ---- Errors. Those that would spoil a capture end it instead.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return error ? "cudaErrorInvalidValue" : "cudaSuccess"; }
const char* cudaGetErrorString(cudaError_t error) { return error ? "invalid argument" : "no error"; }

// ---- The device

cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  if (*value >= 0) return cudaSuccess;
  if (is_guarded()) fail(UNSUPPORTED, "the emulator has no value for device attribute %d", int(which));
  return cudaErrorInvalidValue;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties = {};
  std::strcpy(p.name, "cpu");
  p.major = device.capability / 10, p.minor = device.capability % 10;
  p.multiProcessorCount = device.multiprocessors;
  p.totalGlobalMem = device.memory_bytes, p.l2CacheSize = device.l2_bytes;
  p.totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
  p.sharedMemPerBlock = DEFAULT_SHARED_BYTES, p.sharedMemPerBlockOptin = device.shared_bytes_per_block;
  p.sharedMemPerMultiprocessor = shared_per_multiprocessor(), p.reservedSharedMemPerBlock = reserved_shared();
  p.regsPerBlock = p.regsPerMultiprocessor = REGISTERS;
  p.warpSize = 32, p.maxThreadsPerBlock = 1024;
  p.maxThreadsPerMultiProcessor = threads_per_multiprocessor();
  p.maxBlocksPerMultiProcessor = blocks_per_multiprocessor();
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    p.maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  p.cooperativeLaunch = p.concurrentKernels = p.unifiedAddressing = true;
  p.clusterLaunch = attribute(cudaDevAttrClusterLaunch);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (std::strncmp(name, "cuTensorMap", 11)) fail(UNSUPPORTED, "the emulator does not run the driver's %s", name);
  *entry = reinterpret_cast<void*>(encode_tensor_map);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Kernels. Their registers and static shared memory are not known here, and count as none.

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value < 0 || value > device.shared_bytes_per_block) return last_error = cudaErrorInvalidValue;
  function_at(kernel).dynamic_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  Function& function = function_at(kernel);
  function.limits_were_asked = true;
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;  // few enough never to limit occupancy
  attributes->binaryVersion = attributes->ptxVersion = device.capability;
  attributes->maxDynamicSharedSizeBytes = function.dynamic_bytes < 0 ? DEFAULT_SHARED_BYTES : function.dynamic_bytes;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int threads, size_t shared_bytes) {
  if (threads < 1) return last_error = cudaErrorInvalidValue;
  const int by_threads = threads > 1024 ? 0 : threads_per_multiprocessor() / ((threads + 31) / 32 * 32);
  const int by_shared = shared_per_multiprocessor() / std::max<size_t>(shared_bytes + reserved_shared(), 1);
  *blocks = std::min({by_threads, by_shared, blocks_per_multiprocessor()});
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

}  // extern "C"
}  // namespace kfemu
