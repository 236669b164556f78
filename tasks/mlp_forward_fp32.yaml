name: mlp_forward_fp32
description: A ReLU network with one hidden layer, which saves its activations for the backward pass, in float32.
dtype: float32
shapes:
  mnist: {B: 8192, I: 784, H: 256, O: 10}
inputs:
  x:  [B, I]
  w1: {shape: [H, I], scale: 0.05}
  b1: {shape: [H], scale: 0.1}
  w2: {shape: [O, H], scale: 0.05}
  b2: {shape: [O], scale: 0.1}
outputs:
  h: [B, H]
  y: [B, O]
reference: |
  h = np.maximum(x @ w1.T + b1, 0)
  y = h @ w2.T + b2
baseline: ../baselines/mlp_forward_fp32.cu
