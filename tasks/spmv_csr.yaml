name: spmv_csr
description: >-
  A sparse matrix of R rows and C columns, in CSR form, times a vector. Row r has the entries from offsets[r] up to
  offsets[r + 1]; offsets never falls, starts at 0 and ends at NNZ. Row lengths follow a power law, in random order.
  At the timed shape the mean is 16 and the median 3, a ninth of the rows are empty, and the longest have about 32,000
  entries. A row's columns are random, in any order, and may repeat.
dtype: float32
shapes:
  main: {R: 1048576, C: 1048576, NNZ: 16777216}
inputs:
  offsets:
    shape: [R + 1]
    dtype: int32
    range: [0, 65536]
    # Each row gets a whole weight of 1 or more, with a Pareto tail, and that share of the entries.
    from: >-
      (lambda ends: (ends - ends[0]) / (ends[-1] - ends[0]) * NNZ)(
      np.cumsum((64 * (65536 / (65536 - offsets)) ** 0.8).astype(np.int64) - 63))
  columns: {shape: [NNZ], dtype: int32, range: [0, C]}
  values: [NNZ]
  x: [C]
outputs:
  y: [R]
reference: |
  rows = np.searchsorted(offsets, np.arange(NNZ), side="right") - 1
  y = np.bincount(rows, weights=values * x[columns], minlength=R)
peer: |
  y = torch.sparse_csr_tensor(offsets, columns, values, (R, C), check_invariants=False) @ x   # cuSPARSE
baseline: ../baselines/spmv_csr.cu
