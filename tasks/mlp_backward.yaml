name: mlp_backward
description: Gradients of a ReLU network with one hidden layer, from its saved activations.
dtype: bfloat16                      # of every tensor that names none: float32, float16, bfloat16
shapes:                              # each is checked and timed; the score is the geometric mean
  wide:   {B: 8192, I: 1024, H: 4096, O: 1024}
  mnist:  {B: 8192, I: 784, H: 256, O: 10}
  narrow: {B: 262144, I: 64, H: 128, O: 16}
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
peer: |                              # optional; what `kforge bench` times in PyTorch
  dh = torch.ops.aten.threshold_backward(dy @ w2, h, 0)  # the one kernel that autograd runs for a ReLU
  dx = dh @ w1
  dw1 = dh.T @ x
  db1 = dh.sum(0)
  dw2 = dy.T @ h
  db2 = dy.sum(0)
baseline: ../baselines/mlp_backward.cu   # optional; relative to this file
