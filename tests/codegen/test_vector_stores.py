"""nvcc may split a float32 vector's store into words, which costs a memory-bound kernel half its speed."""

import re

import pytest

from codegen.test_workspace import ptx_of
from ir.references import make_task
from kforge.codegen import Planner
from kforge_toolchain.device import emulated


@pytest.mark.parametrize("reference", ["y = np.maximum(x, 0)", "y = x * x[:, :1]"])
def test_an_aligned_float32_vector_leaves_in_two_stores(reference, tmp_path):
    planner = Planner(make_task("x[B,H]", "y[B,H]", reference), emulated())
    stores = re.findall(r"\bst\.global(\.v4)?\.[bfu]32", ptx_of(planner.render(planner.first()), tmp_path))
    assert (stores.count(".v4"), stores.count("")) == (2, 8)  # the eight are those of a ragged row
