// Launches in their many forms, streams, memsets and copies.
#include <vector>

#define RUN(kernel, ...) kernel<<<1, 1, 0, stream>>>(__VA_ARGS__)

struct Pair { float a, b; };
struct Holder { void (*kernels[2])(float*, float); };

namespace outer {
template <class T, int N> struct Box { T value[N]; };
template <class T, bool TWICE = false>
__global__ void __launch_bounds__(32) boxed(float* y, T box) { *y = box.value[0] * (TWICE ? 2 : 1); }
}

__global__ void put(float* y, float value);
__global__ void put(float* y, float value) { *y = value; }
__global__ void overloaded(float* y, Pair pair, const float* none = nullptr) { *y = pair.a + pair.b + !none; }
__global__ void overloaded(float* y, const float* none) { *y = none ? -1 : 5; }
template <class... T> __global__ void summed(float* y, T... values) { *y = (values + ...); }
template <class F> static __global__ void apply(float* y, F function) { *y = function(); }
__global__ void copy_plus_one(const float* from, float* to) { *to = *from + 1; }
__global__ void own_parameters(float* y, int n) { y += threadIdx.x, n += threadIdx.x, *y = n; }
__global__ __launch_bounds__(64, 2) void bounded() {}

__global__ void indices(float* y) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int at = block * blockDim.x * blockDim.y * blockDim.z + thread;
  y[at] += at;
}

template <int COPY>
__global__ void dynamic(float* y, int n) {
  extern __shared__ float words[];
  words[n / 4 - 1] = 7;
  *y = words[n / 4 - 1];
}

__global__ void both_kinds(float* y) {
  __shared__ float fixed[8192];
  extern __shared__ float more[];
  fixed[threadIdx.x] = more[threadIdx.x] = 1;
  __syncthreads();
  *y = fixed[0] + more[0];
}

__constant__ float table[4];
__device__ float offset = 10;
__global__ void from_symbols(float* y) { y[threadIdx.x] = table[threadIdx.x] + offset; }

LAUNCH {
  TEST(forms) {
    std::vector<float> values = {1, 2};
    put<<<1, 1>>>(y, values[0]);
    RUN(put, y + 1, values[1]);
    values.assign(2, -1);
    ::outer::boxed<outer::Box<int, (2 > 1)>><<<dim3{1, 1}, 2 >> 1>>>(y + 2, {{3}});
    overloaded<<<1, 1>>>(y + 3, {1, 2});
    if (n == 0) overloaded<<<1, 1>>>(y + 4, NULL); else put<<<1, 1>>>(y + 4, 0);
    n ? put<<<1, 1>>>(y + 5, 0) : summed<<<1, 1>>>(y + 5, 1, 2.0, 3u);
    Holder holder = {{nullptr, put}}, *pointer = &holder;
    pointer->kernels[1]<<<1, 1>>>(y + 6, 7);
    if (!n) (*holder.kernels[1])<<<1, 1>>>(y + 7, 8);
    apply<<<1, 1>>>(y + 8, [=] __device__() { return n + 9; });
    cudaLaunchConfig_t config = {1, 1, 0, stream};
    cudaLaunchKernelEx(&config, put, y + 9, 10);
    float *to = y + 10, value = 11;
    void* arguments[] = {&to, &value};
    cudaLaunchKernel((const void*)put, 1, 1, arguments, 0, stream);
    outer::boxed<outer::Box<int, 1>, true>
        <<<1, 1>>>
        (y + 11, {{6}});
  }
  TEST(own_parameters) own_parameters<<<1, 64>>>(y, 100);
  TEST(indices) indices<<<dim3(2, 3, 4), dim3(5, 3, 3)>>>(y);
  TEST(memory) {
    cudaMemcpyAsync(y, x, 32, cudaMemcpyDeviceToDevice, stream);
    cudaMemset2DAsync(y + 4, 8, 0, 4, 2, stream);
    cudaMemcpyToSymbolAsync(table, x, sizeof table, 0, cudaMemcpyDeviceToDevice, stream);
    from_symbols<<<1, 4>>>(y);
  }
  TEST(device) {
    cudaDeviceProp properties;
    int shared, blocks;
    cudaGetDeviceProperties(&properties, 0);
    cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, put, 256, 40 << 10);
    RUN(put, y, properties.multiProcessorCount), RUN(put, y + 1, shared), RUN(put, y + 2, blocks);
    apply<<<1, 1>>>(y + 3, [] __device__() {
#ifdef __CUDA_ARCH__
      return __CUDA_ARCH__;
#endif
    });
  }

  static cudaStream_t side;
  static cudaEvent_t event;
  if (!side) cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), cudaEventCreate(&event);
  const auto wait = [](cudaStream_t waiter, cudaStream_t awaited) {
    cudaEventRecord(event, awaited);
    cudaStreamWaitEvent(waiter, event);
  };
  TEST(streams) {  // n has a bit for each wait
    if (n & 1) wait(side, stream);
    put<<<1, 1, 0, side>>>(y, 1);
    if (n & 2) wait(stream, side);
    copy_plus_one<<<1, 1, 0, stream>>>(y, y + 1);
    if (n & 4) wait(stream, side);
  }

  TEST(raised_limit) {
    cudaFuncSetAttribute(dynamic<0>, cudaFuncAttributeMaxDynamicSharedMemorySize, n);
    dynamic<0><<<1, 1, n>>>(y, n);
  }
  TEST(limit_of_another_kernel) {
    cudaFuncSetAttribute(dynamic<0>, cudaFuncAttributeMaxDynamicSharedMemorySize, 100 << 10);
    dynamic<1><<<1, 1, 100 << 10>>>(y, 100 << 10);
  }
  TEST(static_and_dynamic) both_kinds<<<1, 32, 32 << 10>>>(y);
  TEST(empty_grid) put<<<n, 1>>>(y, 1);
  TEST(tall_grid) put<<<dim3(1, 65536), 1>>>(y, 1);
  TEST(large_block) put<<<1, dim3(32, 33)>>>(y, 1);
  TEST(over_bounds) bounded<<<1, 128>>>();
  TEST(synchronises) cudaStreamSynchronize(stream);
  TEST(reads_back) cudaMemcpy(&n, y, 4, cudaMemcpyDeviceToHost);
  TEST(host_crash) RUN(put, y, *reinterpret_cast<float*>(size_t(n) + 64));
}
