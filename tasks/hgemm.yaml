name: hgemm
description: A float16 matrix product with float32 sums, as in a linear layer.
dtype: float16
shapes:
  4096x4096x4096: {M: 4096, N: 4096, K: 4096}
  8192x8192x8192: {M: 8192, N: 8192, K: 8192}
  1024x1024x1024: {M: 1024, N: 1024, K: 1024}
  128x4096x4096:  {M: 128, N: 4096, K: 4096}
  2048x512x8192:  {M: 2048, N: 512, K: 8192}
inputs:
  x: [M, K]
  w: {shape: [N, K], scale: 0.02}   # at K = 16384, even terms of one sign stay far below float16's 65504
outputs:
  y: [M, N]
reference: |
  y = x @ w.T
baseline: ../baselines/hgemm.cu
