name: hardswish_mlp_forward
description: Four layers with hardswish between them, an odd count of rows and five outputs.
dtype: float16
shapes:
  main: {B: 65537, I: 40, H: 256, G: 192, K: 72, O: 5}
inputs:
  x:  [B, I]
  w1: {shape: [H, I], scale: 0.15}
  b1: {shape: [H], scale: 0.1}
  w2: {shape: [G, H], scale: 0.1}
  b2: {shape: [G], scale: 0.1}
  w3: {shape: [K, G], scale: 0.1}
  b3: {shape: [K], scale: 0.1}
  w4: {shape: [O, K], scale: 0.1}
outputs:
  y: [B, O]
reference: |
  a = x @ w1.T + b1
  b = (a * np.clip(a + 3, 0, 6) / 6) @ w2.T + b2
  c = (b * np.clip(b + 3, 0, 6) / 6) @ w3.T + b3
  y = (c * np.clip(c + 3, 0, 6) / 6) @ w4.T
peer: |
  h = F.hardswish(F.linear(x, w1, b1), inplace=True)
  g = F.hardswish(F.linear(h, w2, b2), inplace=True)
  y = F.linear(F.hardswish(F.linear(g, w3, b3), inplace=True), w4)
