// Linked into every kernel library, each of which has a CUDA runtime of its own.

#include <cuda_runtime_api.h>

#include <cstring>

// The error that the library's last launch left behind, or null.
extern "C" const char* kforge_last_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Looking a driver function up by name would get round the vetting of symbols, so only tensor maps are served.
static bool served(const char* name, void** entry) {
  *entry = nullptr;
  return !std::strncmp(name, "cuTensorMap", 11) || !std::strncmp(name, "cuGetError", 10);
}

#define WRAP(function, parameters, arguments)                    \
  extern "C" cudaError_t __real_##function parameters;           \
  extern "C" cudaError_t __wrap_##function parameters {          \
    return served(name, entry) ? __real_##function arguments : cudaErrorNotPermitted; \
  }

WRAP(cudaGetDriverEntryPointByVersion_ptsz,
     (const char* name, void** entry, unsigned version, unsigned long long flags, void* status),
     (name, entry, version, flags, status))
#if CUDART_VERSION < 13000
WRAP(cudaGetDriverEntryPoint_ptsz, (const char* name, void** entry, unsigned long long flags, void* status),
     (name, entry, flags, status))
#endif
