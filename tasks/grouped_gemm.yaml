name: grouped_gemm
description: >-
  The grouped GEMM of a mixture-of-experts layer. The T tokens are sorted by expert, and expert e multiplies the rows
  from offsets[e - 1], or from 0, up to offsets[e] by its own weights. offsets never falls and ends at T. It changes
  from call to call, and only the device knows it. A group may have any length, from none of the rows to all. In timed
  data the lengths are spread exponentially, in random order: about 70 to 3,000 rows with few experts. With many, two
  groups are empty and the rest have about 5 to 625.
dtype: bfloat16
shapes:
  few_experts:  {E: 8, T: 8192, N: 1792, K: 4096}
  many_experts: {E: 64, T: 8192, N: 768, K: 2048}
dynamic: [T]
constraints:   # torch._grouped_mm needs these too
  - N % 8 == 0
  - K % 8 == 0
  - E < 1024
inputs:
  x: [T, K]
  w: {shape: [E, N, K], scale: 0.02}
  offsets:
    shape: [E]
    dtype: int32
    range: [0, 65536]
    # An expert's share follows from the rank of its draw, so every draw takes about as long as another. The lowest
    # 32nd get no tokens. Nor does any but the highest that draws a 0, which in skewed data is half of them.
    from: >-
      (lambda rank: (lambda ends: ends * T // ends[-1])(np.cumsum(
      (1 - 4096 * np.log(1 - (rank + 0.5) / E)).astype(np.int64)
      * ((rank >= E // 32) & ((offsets > 0) | (rank == E - 1))))))(np.argsort(np.argsort(offsets)))
outputs:
  y: [T, N]
reference: |
  groups = np.split(x, offsets.tolist()[:-1])
  y = np.concatenate([rows @ weights.T for rows, weights in zip(groups, w) if len(rows)])
peer: |
  y = torch._grouped_mm(x, w.transpose(1, 2), offs=offsets)
baseline: ../baselines/grouped_gemm.cu
