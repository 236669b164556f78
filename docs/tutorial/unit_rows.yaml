name: unit_rows
description: Adds a bias to each row, and scales the row to length 1.
dtype: float32
shapes:
  batch: {R: 16384, C: 1024}
inputs:
  x: [R, C]
  bias: [C]
scalars: {eps: 1e-6}
outputs:
  y: [R, C]
reference: |
  v = x + bias
  y = v / np.sqrt((v * v).sum(axis=1, keepdims=True) + eps)
