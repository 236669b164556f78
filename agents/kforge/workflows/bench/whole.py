"""A KernelBench problem as a whole model. Each has a process of its own, so none inherits Dynamo's state or memory."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from kforge.bench.problems import ProblemBench
from kforge.bench.result import TaskBench
from kforge.runs.group.model import ModelResult
from kforge_toolchain.errors import InputError, MachineError
from kforge_toolchain.process import excerpt

# PyTorch allows TF32 in convolutions by default, and not in GEMMs.
_EXAMPLE = (
    "[setattr(each, 'allow_tf32', {tf32}) for backends in [__import__('torch').backends]"
    " for each in (backends.cudnn, backends.cuda.matmul)]"
    " and (Model(*(get_init_inputs() if 'get_init_inputs' in globals() else ())), get_inputs())"
)


def whole_model(name: str, path: Path, tf32: bool, options: Mapping[str, object]) -> TaskBench:
    """`options` are those of `kforge optimize`, or None. With no region in use, it has fallen back to torch.compile."""
    given = [f"--{option}={value}" for option, value in options.items() if value is not None]
    subject = f"{path.absolute()}:{_EXAMPLE.format(tf32=tf32)}"
    command = [sys.executable, "-P", "-m", "kforge", "optimize", subject, "--forward", "--json", *given]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    try:
        result = ModelResult.model_validate_json(done.stdout)
    except ValidationError:
        fault = InputError if done.returncode == InputError.exit_status else MachineError
        raise fault(excerpt("\n".join(done.stderr.splitlines()[-3:]), 600) or "its process died") from None
    if result.status != "finished":
        raise MachineError(f"its run {result.status}: {result.message}")
    speedup = result.speedup if any(each.status == "used" for each in result.regions) else None
    problem = ProblemBench(over_compile=speedup)
    return TaskBench(task=name, run=result.run, model=result.model, problem=problem)
