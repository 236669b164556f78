// Kernels and their launches. The rewriter turns a kernel's body into a lambda that copies its parameters, and a
// launch into a plain call. So C++ itself resolves overloads and converts arguments, as it does under nvcc.
#pragma once

extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace kfemu {

static char this_library;

constexpr unsigned max_threads(unsigned threads = 0, unsigned = 0, unsigned = 0) { return threads; }

// Inlined, so that the kernel itself calls `enqueue`. Each thread gets its own bytewise copy of the parameters.
template <class Body>
__attribute__((always_inline)) inline void kernel(const char* name, unsigned max_threads, const Body& body) {
  const auto run = [](const void* bytes) {
    union Own {
      Body body;
      Own() {}
      ~Own() {}
    } own;
    memcpy(static_cast<void*>(&own), bytes, sizeof(Body));
    own.body();
  };
  enqueue({name, &this_library, max_threads, run, &body, sizeof body});
}

template <class T>
T& shared_variable(size_t alignment, const char* name) {
  return *static_cast<T*>(static_shared(&this_library, sizeof(T), alignment, name));
}

template <class T>
T& extern_shared_variable() {
  return *static_cast<T*>(dynamic_shared(&this_library));
}

template <class... Parameters, size_t... I>
void call_unpacked(void (*function)(Parameters...), void** arguments, std::index_sequence<I...>) {
  function(*static_cast<Parameters*>(arguments[I])...);
}

template <class... Parameters>
void call_unpacked(void (*function)(Parameters...), void** arguments) {
  call_unpacked(function, arguments, std::index_sequence_for<Parameters...>());
}

template <class... Parameters, class... Arguments>
cudaError_t launch_extended(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  configure_extended(*config);
  kernel(std::forward<Arguments>(arguments)...);
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t launch_extended_packed(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), void** arguments) {
  configure_extended(*config);
  call_unpacked(kernel, arguments);
  return cudaSuccess;
}

template <class... Parameters>
cudaError_t launch_packed(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                          size_t shared_bytes = 0, cudaStream_t stream = nullptr) {
  configure(grid, block, shared_bytes, stream);
  call_unpacked(kernel, arguments);
  return cudaSuccess;
}

template <class Kernel>
cudaError_t launch_packed(Kernel*, dim3, dim3, void**, size_t = 0, cudaStream_t = nullptr) {
  KFEMU_UNSUPPORTED("launches through an untyped pointer");
  return cudaErrorNotSupported;
}

template <class Kernel>
cudaError_t launch_extended_packed(const cudaLaunchConfig_t*, Kernel*, void**) {
  KFEMU_UNSUPPORTED("launches through an untyped pointer");
  return cudaErrorNotSupported;
}

template <class Kernel>
cudaError_t launch_cooperative(Kernel*, dim3, dim3, void**, size_t = 0, cudaStream_t = nullptr) {
  KFEMU_UNSUPPORTED("cooperative launches");
  return cudaErrorNotSupported;
}

template <class Kernel>
cudaError_t cluster_occupancy(int*, Kernel*, const cudaLaunchConfig_t*) {
  KFEMU_UNSUPPORTED("clusters");
  return cudaErrorNotSupported;
}

}  // namespace kfemu

#define cudaLaunchKernel kfemu::launch_packed
#define cudaLaunchKernelEx kfemu::launch_extended
#define cudaLaunchKernelExC kfemu::launch_extended_packed
#define cudaLaunchCooperativeKernel kfemu::launch_cooperative
#define cudaOccupancyMaxActiveClusters kfemu::cluster_occupancy
#define cudaOccupancyMaxPotentialClusterSize kfemu::cluster_occupancy

// Kernels run one after another, so a dependent launch has nothing to wait for.
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

// ---- Overloads that cuda_runtime.h has only for nvcc.

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <class... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Parameters...)) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

template <class... Parameters>
cudaError_t cudaFuncSetCacheConfig(void (*kernel)(Parameters...), cudaFuncCache preference) {
  return cudaFuncSetCacheConfig(reinterpret_cast<const void*>(kernel), preference);
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, const T& symbol) {
  *address = (void*)&symbol;
  return cudaSuccess;
}

template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t stream = nullptr) {
  return cudaMemcpyAsync((char*)&symbol + offset, from, bytes, kind, stream);
}

template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                      cudaMemcpyKind kind = cudaMemcpyDeviceToHost, cudaStream_t stream = nullptr) {
  return cudaMemcpyAsync(to, (const void*)((const char*)&symbol + offset), bytes, kind, stream);
}
