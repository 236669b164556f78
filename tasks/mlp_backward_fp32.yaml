name: mlp_backward_fp32
description: Gradients of a ReLU network with one hidden layer, from its saved activations, in float32.
dtype: float32
shapes:
  mnist: {B: 8192, I: 784, H: 256, O: 10}
inputs:
  x:  [B, I]
  h:  {shape: [B, H], from: "np.maximum(h, 0)"}
  w1: {shape: [H, I], scale: 0.05}
  w2: {shape: [O, H], scale: 0.05}
  dy: [B, O]
outputs:
  dx: [B, I]
  dw1: [H, I]
  db1: [H]
  dw2: [O, H]
  db2: [O]
reference: |
  dh = (dy @ w2) * (h > 0)
  dx = dh @ w1
  dw1 = dh.T @ x
  db1 = dh.sum(axis=0)
  dw2 = dy.T @ h
  db2 = dy.sum(axis=0)
baseline: ../baselines/mlp_backward_fp32.cu
