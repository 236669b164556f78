name: norm
description: RMSNorm of each row.
dtype: float32
shapes:
  main: {R: 4096, C: 1024}
inputs:
  x: [R, C]
  w: [C]
scalars: {eps: 1e-5}
outputs:
  y: [R, C]
reference: |
  y = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * w
