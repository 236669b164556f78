"""Task files, references and signatures."""

from kforge_toolchain.task.dtypes import DType
from kforge_toolchain.task.load import TaskFile, load_task
from kforge_toolchain.task.model import Sizes, Task, Tensor
from kforge_toolchain.task.review import review_task
from kforge_toolchain.task.shapes import fit_shape, is_valid
from kforge_toolchain.task.signature import Signature
from kforge_toolchain.task.store import store_task

__all__ = [
    "DType",
    "Signature",
    "Sizes",
    "Task",
    "TaskFile",
    "Tensor",
    "fit_shape",
    "is_valid",
    "load_task",
    "review_task",
    "store_task",
]
