name: adapter_forward
description: A residual adapter, which goes down to a few features, through a GELU, and up again.
dtype: bfloat16
shapes:
  main: {B: 50000, D: 768, R: 48}
inputs:
  x:      [B, D]
  w_down: {shape: [R, D], scale: 0.04}
  b_down: {shape: [R], scale: 0.1}
  w_up:   {shape: [R, D], scale: 0.1}
outputs:
  y: [B, D]
reference: |
  z = x @ w_down.T + b_down
  y = x + (0.5 * z * (1 + erf(z / np.sqrt(2)))) @ w_up
peer: |
  y = torch.addmm(x, F.gelu(F.linear(x, w_down, b_down)), w_up)
