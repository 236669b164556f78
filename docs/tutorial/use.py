"""Calls the exported kernel from CuPy, and compares it with NumPy."""

import cupy
import numpy as np
from unit_rows import run

rng = np.random.default_rng(0)
x, bias = rng.standard_normal((16384, 1024), np.float32), rng.standard_normal(1024, np.float32)

y = run(cupy.asarray(x), cupy.asarray(bias))

v = x.astype(np.float64) + bias
np.testing.assert_allclose(y.get(), v / np.linalg.norm(v, axis=1, keepdims=True), atol=1e-6)
print(f"{y.shape} {y.dtype} agrees with NumPy")
