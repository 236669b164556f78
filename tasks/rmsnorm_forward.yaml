name: rmsnorm_forward
description: Each row divided by its root mean square, times a weight for each column.
dtype: bfloat16
shapes:
  main: {B: 32768, H: 4096}
inputs:
  x: [B, H]
  w: [H]
scalars: {eps: 1e-6}
outputs:
  y: [B, H]
reference: |
  rstd = 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps)
  y = x * rstd * w
peer: |
  y = F.rms_norm(x, (H,), w, eps)
baseline: ../baselines/rmsnorm_forward.cu
