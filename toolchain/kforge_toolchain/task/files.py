"""Reads the user's own tensors."""

from pathlib import Path
from typing import Any

import numpy as np

from kforge_toolchain.task.model import Tensor


def read_tensor(folder: Path, tensor: Tensor) -> Any:
    assert tensor.file is not None
    return np.load(folder / tensor.file.path).astype(tensor.dtype.numpy)
