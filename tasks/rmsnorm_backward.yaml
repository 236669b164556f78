name: rmsnorm_backward
description: Gradients of RMS normalisation, from its input.
dtype: bfloat16
shapes:
  main: {B: 32768, H: 4096}
inputs:
  x:  [B, H]
  w:  [H]
  dy: [B, H]
scalars: {eps: 1e-6}
outputs:
  dx: [B, H]
  dw: [H]
reference: |
  rstd = 1 / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps)
  xhat = x * rstd
  g = dy * w
  dx = rstd * (g - xhat * (g * xhat).mean(axis=1, keepdims=True))
  dw = (dy * xhat).sum(axis=0)
peer: |
  xf, dyf = x.float(), dy.float()
  rstd = torch.rsqrt(xf.square().mean(dim=1, keepdim=True) + eps)
  xhat = xf * rstd
  g = dyf * w.float()
  dx = (rstd * (g - xhat * (g * xhat).mean(dim=1, keepdim=True))).to(x.dtype)
  dw = (dyf * xhat).sum(dim=0).to(w.dtype)
baseline: ../baselines/rmsnorm_backward.cu
