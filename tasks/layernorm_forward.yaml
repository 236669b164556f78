name: layernorm_forward
description: Each row brought to mean 0 and variance 1, with a weight and a bias for each column.
dtype: bfloat16
shapes:
  main: {B: 32768, H: 4096}
inputs:
  x: [B, H]
  w: [H]
  b: [H]
scalars: {eps: 1e-5}
outputs:
  y: [B, H]
reference: |
  mean = x.mean(axis=1, keepdims=True)
  rstd = 1 / np.sqrt(x.var(axis=1, keepdims=True) + eps)
  y = (x - mean) * rstd * w + b
peer: |
  y = F.layer_norm(x, (H,), w, b, eps)
baseline: ../baselines/layernorm_forward.cu
