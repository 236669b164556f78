name: mlp_forward
description: A ReLU network with one hidden layer, which saves its activations for the backward pass.
dtype: bfloat16
shapes:
  wide:   {B: 8192, I: 1024, H: 4096, O: 1024}
  mnist:  {B: 8192, I: 784, H: 256, O: 10}
  narrow: {B: 262144, I: 64, H: 128, O: 16}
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
peer: |
  h = F.linear(x, w1, b1).relu_()
  y = F.linear(h, w2, b2)
baseline: ../baselines/mlp_forward.cu
