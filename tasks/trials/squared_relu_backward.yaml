name: squared_relu_backward
description: Gradients of a squared ReLU network at odd sizes, with one weight as [in, out] and one as [out, in].
dtype: bfloat16
shapes:
  main: {B: 20011, I: 131, H: 517, O: 37}
inputs:
  x:  [B, I]
  z:  [B, H]
  w1: {shape: [I, H], scale: 0.05}
  w2: {shape: [O, H], scale: 0.05}
  dy: [B, O]
outputs:
  dx: [B, I]
  dw1: [I, H]
  db1: [H]
  dw2: [O, H]
reference: |
  r = np.maximum(z, 0)
  dz = (dy @ w2) * 2 * r
  dx = dz @ w1.T
  dw1 = x.T @ dz
  db1 = dz.sum(axis=0)
  dw2 = dy.T @ (r * r)
peer: |
  r = F.relu(z)
  dz = (dy @ w2).mul_(r).mul_(2)
  dx = dz @ w1.T
  dw1 = x.T @ dz
  db1 = dz.sum(0)
  dw2 = dy.T @ r.square_()
