"""Task files, references and signatures."""

from kforge_toolchain.task.dtypes import DType
from kforge_toolchain.task.model import Sizes, Task, Tensor
from kforge_toolchain.task.signature import Signature

__all__ = ["DType", "Signature", "Sizes", "Task", "Tensor"]
