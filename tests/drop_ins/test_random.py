"""Random modules as drop-ins: each call gives PyTorch's outputs and gradients, or is refused.

KFORGE_DROP_INS=100 tries a hundred, and KFORGE_DROP_INS=100:500 those from the seed 500 on. A module that is refused
as a whole is then skipped, with the cause.
"""

import os
import re

import pytest

from kforge.codegen import Untraceable
from kforge_toolchain.errors import InputError

torch = pytest.importorskip("torch", reason="needs PyTorch, which is the extra `torch`")

from drop_ins.oracle import Refused, differences  # noqa: E402
from drop_ins.random_modules import calls, draw_module, original_of  # noqa: E402

COUNT, FIRST = map(int, [*os.environ.get("KFORGE_DROP_INS", "3:1").split(":"), "0"][:2])


def tried(maker, folder, seed):
    """The number of calls, the cause of each refusal, and each silent difference."""
    drawn = draw_module(seed)
    original, every = original_of(drawn, seed).to(maker.place), list(calls(drawn, seed))
    (file := folder / f"net_{seed}.py").write_text(drawn.text)
    try:
        made = maker.make(file, "Net().eval()", *drawn.inputs, backward=drawn.backward, choice=seed)
    except (InputError, Untraceable) as error:
        return len(every), [f"seed {seed}: {error}"] * len(every), []
    maker.faults.clear()
    drop_in, refusals, silent = made.sharing(original), [], []
    # A drop-in learns layouts from fake tensors, which in these two differ from the CPU's own kernels.
    layouts = maker.place == "cuda" or not re.search("BatchNorm|logsigmoid", drawn.text)
    if matrices := [each for each in original.parameters() if each.ndim == 2]:
        every.append(("a weight of NaN", every[0][1]))
    for name, arguments in every:
        if name == "a weight of NaN":
            matrices[-1].detach()[1, 2] = torch.nan
        placed = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=maker.place).copy_(x)
            for x in arguments.values()
        ]
        try:
            silent += [
                f"seed {seed}, {name}: {each}"
                for each in differences(original, drop_in, placed, drawn.backward, layouts)
            ]
        except Refused as error:
            refusals.append(f"seed {seed}, {name}: {error}")
    return len(every), refusals, silent


@pytest.mark.device
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_drop_in_gives_what_pytorch_gives_or_refuses(seed, maker, tmp_path):
    count, refusals, silent = tried(maker, tmp_path, seed)
    print(f"{count} calls, {len(refusals)} refused, {len(silent)} differences", *dict.fromkeys(refusals), sep="\n")
    assert (silent, maker.faults) == ([], []), draw_module(seed).text
    if len(refusals) == count and "KFORGE_DROP_INS" in os.environ:
        pytest.skip(refusals[0])
    assert len(refusals) <= count / 10
