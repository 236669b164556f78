name: gelu_mlp
description: A GELU network with one hidden layer.
dtype: bfloat16
shapes:
  narrow: {B: 262144, I: 64, H: 128, O: 16}
inputs:
  x:  [B, I]
  w1: {shape: [H, I], scale: 0.1}
  b1: {shape: [H], scale: 0.1}
  w2: {shape: [O, H], scale: 0.1}
  b2: {shape: [O], scale: 0.1}
outputs:
  y: [B, O]
reference: |
  z = x @ w1.T + b1
  h = 0.5 * z * (1 + erf(z / np.sqrt(2)))
  y = h @ w2.T + b2
peer: |
  y = F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)
backward: true                       # every input gets a gradient, and what to save is measured
