// The calls of the CUDA driver that an export's test makes, on host memory. GPUs 0 and 1 are sm_90, and GPU 2 is sm_80.
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return getenv("HOST_NO_GPU") ? 100 : 0; }
int cuGetErrorName(int status, const char** name) { return *name = "CUDA_ERROR_NO_DEVICE", 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetCount(int* count) { return *count = 3, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = attribute == 76 ? 0 : device == 2 ? 8 : 9, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return setenv("HOST_CONTEXT", device == 2 ? "2" : "0", 1); }
int cuCtxSetCurrent(void* context) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuMemAlloc_v2(void** address, size_t bytes) { return posix_memalign(address, 256, bytes) ? 2 : 0; }
int cuMemFree_v2(void* address) { return free(address), 0; }
int cuMemsetD8_v2(void* address, unsigned char value, size_t bytes) { return memset(address, value, bytes), 0; }
int cuMemcpy(void* target, const void* source, size_t bytes) { return memcpy(target, source, bytes), 0; }
