import subprocess
import sys

SCRIPT = """
import importlib, pkgutil
import kforge.compiler.frontend.numpy.tracer
from kforge.compiler.frontend import numpy as package
from kforge.compiler.frontend.numpy.registry import FUNCTIONS

known = set(FUNCTIONS)
for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
print(*sorted(set(FUNCTIONS) - known))
"""


def test_the_tracer_knows_every_function_whatever_else_is_imported():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert not done.stdout.split()
