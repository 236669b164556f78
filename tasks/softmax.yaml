name: softmax
description: The softmax of each row.
dtype: bfloat16
shapes:
  main: {B: 32768, H: 4096}
inputs:
  x: [B, H]
outputs:
  y: [B, H]
reference: |
  top = x.max(axis=1, keepdims=True)
  e = np.exp(x - top)
  sum_exp = e.sum(axis=1, keepdims=True)
  y = e / sum_exp
peer: |
  y = torch.softmax(x, dim=1)
baseline: ../baselines/softmax.cu
