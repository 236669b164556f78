format: 1
name: gated_lookup
description: Adds gated rows of a table to a state, and gives the sum of their squares.
dtype: bfloat16
shapes:
  small: {V: 1000, D: 64, B: 4096}
  large: {V: 50000, D: 1024, B: 65536}
constraints: [D % 8 == 0]
inputs:
  state: {shape: [B, D], dtype: float32}
  table: {shape: [V, 2 * D], scale: 0.5}
  ids: {shape: [B], dtype: int32, range: [0, V]}
  gate: {shape: [B, 1], from: "np.abs(gate)"}
scalars: {rate: 1e-2}
outputs:
  state: [B, D]
  norm: {shape: [], dtype: float32}
tolerance: {norm: 1e-4}
allow: [tf32]
deterministic: true
flops: 4 * B * D
reference: |
  step = rate * gate * table[ids][:, :D]
  state = state + step
  norm = (step * step).sum()
