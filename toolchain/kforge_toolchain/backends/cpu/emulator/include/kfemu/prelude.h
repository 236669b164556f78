// Stands in for all that nvcc gives a kernel file unasked. It is precompiled, along with the usual headers.
#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "runtime.h"
// The rest build on each other, in this order.
#include "launch.h"
#include "memory.h"
#include "warp.h"
#include "integers.h"
#include "floats.h"
#include "halves.h"
#include "atomics.h"
#include "ptx.h"

// These reach the rewriter as they were written.
#undef __global__
#undef __shared__
#undef __launch_bounds__
#undef __cluster_dims__

#undef __forceinline__
#define __forceinline__ inline
#define __builtin_assume(condition) ((void)0)

#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDACC_EXTENDED_LAMBDA__ 1
#define __CUDACC_VER_MAJOR__ (CUDART_VERSION / 1000)
#define __CUDACC_VER_MINOR__ (CUDART_VERSION % 1000 / 10)
