name: unit_rows_backward
description: Gradients of rows of odd length that are scaled to length one, and then by a weight.
dtype: float32
shapes:
  main: {B: 20000, D: 1537}
inputs:
  x:  [B, D]
  w:  [D]
  dy: [B, D]
outputs:
  dx: [B, D]
  dw: [D]
reference: |
  r = 1 / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6)
  u = x * r
  g = dy * w
  dx = r * (g - u * (g * u).sum(axis=1, keepdims=True))
  dw = (dy * u).sum(axis=0)
peer: |
  r = torch.rsqrt((x * x).sum(1, keepdim=True) + 1e-6)
  u = x * r
  g = dy * w
  dx = r * (g - u * (g * u).sum(1, keepdim=True))
  dw = (dy * u).sum(0)
