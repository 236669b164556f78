name: layernorm_backward
description: Gradients of layer normalisation, from its input and each row's saved mean and reciprocal deviation.
dtype: bfloat16
shapes:
  main: {B: 32768, H: 4096}
inputs:
  x:    [B, H]
  w:    [H]
  dy:   [B, H]
  mean: {shape: [B], dtype: float32, from: "x.mean(axis=1)"}
  rstd: {shape: [B], dtype: float32, from: "1 / np.sqrt(x.var(axis=1) + 1e-5)"}
outputs:
  dx: [B, H]
  dw: [H]
  db: [H]
reference: |
  xhat = (x - mean[:, None]) * rstd[:, None]
  g = dy * w
  dx = rstd[:, None] * (g - g.mean(axis=1, keepdims=True) - xhat * (g * xhat).mean(axis=1, keepdims=True))
  dw = (dy * xhat).sum(axis=0)
  db = dy.sum(axis=0)
peer: |
  # The bias gives only the shape and type of its gradient, so w stands in for it.
  dx, dw, db = torch.ops.aten.native_layer_norm_backward(
      dy, x, [H], mean[:, None], rstd[:, None], w, w, [True, True, True]
  )
baseline: ../baselines/layernorm_backward.cu
