"""Gives seeded mutations of the shipped baselines to the CPU's checker, and those that it accepts to an oracle.

python scripts/mutations.py [--count 200] [--seed 0] [--jobs N]      (exits with 1 if a wrong mutant is accepted)
"""

import argparse
import collections
import functools
import inspect
import itertools
import multiprocessing
import os
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import kforge_toolchain
from kforge_toolchain.backends.cpu.emulator import Emulator, Fault, GuardedBuffer, Unsupported, build_emulated
from kforge_toolchain.build.library import build_library
from kforge_toolchain.cache import cached_folder
from kforge_toolchain.device import emulated
from kforge_toolchain.examiner import Examiner
from kforge_toolchain.outcomes import Rejected
from kforge_toolchain.pools.local import LocalPool
from kforge_toolchain.source import Source
from kforge_toolchain.task import Signature, Sizes, Task, load_task
from kforge_toolchain.task.draw import Arrays, Data, draw_inputs

ROOT = Path(__file__).resolve().parent.parent
TASKS = ROOT / "tasks"
BASELINES = {name: (ROOT / f"baselines/{name}.cu").read_text() for name in ("mlp_backward", "mlp_forward")}
KINDS = ("index", "bound", "sign", "barrier", "term")
OUTCOMES = ("rejected", "equal", "unchecked", "escaped")
ORACLE_SECONDS = 180

# ---- Mutations

# Comments, directives and strings match outside the group. Unlike `float*` or `min<int>`, an operator stands in spaces.
TOKEN = re.compile(r'//.*|/\*(?s:.*?)\*/|#.*|".*?"|([\d.]*\d[\w.]*|\w+|<<<|>>>|\+\+|&&|\|\||::|[-+<>=!]=|\S)')
LEVELS = ("; , = += ? : return else <<< >>>", "||", "&&", "== !=", "< <= > >=", "+ -", "* / %")
PRECEDENCE = {text: level for level, texts in enumerate(LEVELS) for text in texts.split()}
SWAPS = {
    "index": "/ %, % /, .x .y, .y .x, threadIdx blockIdx, blockIdx threadIdx, gridDim blockDim",
    "bound": "< <=, <= <, > >=, >= >, == !=, != ==, && ||, || &&, min max, max min",
    "sign": "+ -, - +, += -=, ++ --, < >, > <, >= <=, true false, false true",
    "term": "+= =",
}


@dataclass(frozen=True)
class Mutant:
    baseline: str
    kind: str
    start: int
    end: int
    new: str

    @property
    def text(self) -> str:
        original = BASELINES[self.baseline]
        return original[: self.start] + self.new + original[self.end :]

    def __str__(self) -> str:
        original = BASELINES[self.baseline]
        before, old = original[: self.start].split("\n"), " ".join(original[self.start : self.end].split())
        return f"{self.kind:7} {self.baseline}.cu:{len(before)}:{len(before[-1]) + 1} `{old}` -> `{self.new}`"


class Code:
    """A baseline's tokens, and the rules that apply at each."""

    def __init__(self, baseline: str) -> None:
        self.baseline, self.text = baseline, BASELINES[baseline]
        self.tokens = [token for token in TOKEN.finditer(self.text) if token[1]]
        self.words = [token[0] for token in self.tokens]

    def mutants(self) -> Iterator[Mutant]:
        for at in range(1, len(self.tokens) - 1):
            for kind, first, last, new in self._edits(at):
                yield Mutant(self.baseline, kind, self.tokens[first].start(), self.tokens[last].end(), new)

    def _edits(self, at: int) -> Iterator[tuple[str, int, int, str]]:
        """The kind, the first and last token to replace, and their replacement."""
        previous, word = self.words[at - 1 : at + 1]
        if word in PRECEDENCE and self._level(at) is None:
            return
        for kind, swaps in SWAPS.items():
            for old, new in map(str.split, swaps.split(",")):
                if old in (word, previous + word):
                    yield kind, at - (old != word), at, new
        if word == "]":
            yield from (("index", at, at, f" {sign} 1]") for sign in "+-")
        if self._is_variable(at) and (other := self._neighbour(at)):
            yield "index", at, at, other
        if word.isdigit():
            yield from (("bound", at, at, str(int(word) + step)) for step in (1, -1))
        if word == "!":
            yield "sign", at, at, ""
        if word in ("__syncthreads", "__syncwarp"):
            yield "barrier", at, at + 2, ""
        if word in ("+", "-", "*", "/", "%", "&&", "||"):
            yield "term", self._operand_end(at, -1), at, ""
            yield "term", at, self._operand_end(at, 1), ""

    def _level(self, at: int) -> int | None:
        level, token = PRECEDENCE.get(self.words[at]), self.tokens[at]
        return level if level == 0 or (self.text[token.start() - 1] + self.text[token.end()]).isspace() else None

    def _operand_end(self, operator: int, step: int) -> int:
        """The far end of an operator's left (-1) or right (1) operand."""
        at, depth, loosest = operator, 0, PRECEDENCE[self.words[operator]] + (step > 0)
        while True:
            word, level = self.words[at + step], self._level(at + step)
            depth += step * ((word in "([{") - (word in ")]}"))
            if depth < 0 or (depth == 0 and level is not None and level < loosest):
                return at
            at += step

    def _is_variable(self, at: int) -> bool:
        """Whether a name stands alone as an operand or an argument."""
        return self.words[at].isidentifier() and all(
            self.words[side] in brackets or self._level(side) is not None
            for side, brackets in ((at - 1, "([{"), (at + 1, ")]}"))
        )

    def _neighbour(self, at: int) -> str | None:
        """The nearest other variable on the line."""
        for other in sorted(range(1, len(self.tokens) - 1), key=lambda other: abs(other - at)):
            start, end = sorted((self.tokens[at].start(), self.tokens[other].start()))
            if "\n" not in self.text[start:end] and self.words[other] != self.words[at] and self._is_variable(other):
                return self.words[other]
        return None


def draw(seed: int) -> Iterator[Mutant]:
    """Every distinct mutant, shuffled. The kinds take turns for as long as they last."""
    distinct = {mutant.text: mutant for baseline in BASELINES for mutant in Code(baseline).mutants()}
    mutants = random.Random(seed).sample(list(distinct.values()), len(distinct))
    piles = ([mutant for mutant in mutants if mutant.kind == kind] for kind in KINDS)
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*piles)))


# ---- The oracle. It shares the emulator and the drawing of inputs with the checker, and no shape, reference or bound.


def oracle_shapes() -> Iterator[Sizes]:
    yield {"B": 192, "I": 128, "H": 512, "O": 256}  # whole tiles
    for name in "BIHO":
        yield {"B": 83, "I": 91, "H": 77, "O": 101} | {name: 1}
        yield {"B": 135, "I": 131, "H": 141, "O": 133} | {name: 1031}  # split sums, and several tiles each way
    for long, wide in itertools.permutations("BIHO", 2):  # each part of the workspace is the largest in one of these
        yield dict.fromkeys("BIHO", 3) | {long: 777, wide: 139}
    yield {"B": 3, "I": 2, "H": 66001, "O": 5}  # over 1024 tiles, and sums in as many parts as there can be


def run(baseline: str, text: str) -> dict[str, Arrays] | str:
    """The outputs of each run, or what went wrong."""
    task, results = task_of(baseline), {}
    signature = Signature(task)
    emulator = Emulator(build_emulated(Source(text=text), signature.header, emulated()).library, emulated())
    for sizes, order in itertools.product(oracle_shapes(), (0, 1)):
        where = f"at {sizes} in order {order}"
        try:
            lengths = {tensor.name: tensor.nbytes(sizes) for tensor in task.tensors}
            lengths["workspace"] = signature.workspace_size(emulator.library, sizes)
            buffers = {name: GuardedBuffer(length, at_end=bool(order)) for name, length in lengths.items()}
            for buffer in buffers.values():
                buffer.before[:] = buffer.bytes[:] = buffer.after[:] = 0xFF
            for name, values in draw_inputs(task, TASKS, sizes, Data(order)).items():
                buffers[name].bytes[:] = values.reshape(-1).view(np.uint8)
                buffers[name].protect(read_only=True)
            addresses = {name: buffer.address for name, buffer in buffers.items()}
            arguments = signature.arguments(addresses, sizes, addresses["workspace"], emulator.stream)
            emulator.capture(arguments).replay(order)
        except (Fault, Unsupported, OSError, OverflowError) as error:
            return f"{where}: {error}"
        if any((band != 0xFF).any() for buffer in buffers.values() for band in (buffer.before, buffer.after)):
            return f"{where}: it writes outside its memory"
        results[where] = {each.name: buffers[each.name].bytes.view(each.dtype.numpy).copy() for each in task.outputs}
    return results


def run_in_child(baseline: str, text: str) -> dict[str, Arrays] | str:
    with multiprocessing.get_context("spawn").Pool(1) as child:
        try:
            return child.apply_async(run, (baseline, text)).get(ORACLE_SECONDS)
        except multiprocessing.TimeoutError:
            return "it hangs or crashes"


@functools.cache
def original_outputs(baseline: str) -> dict[str, Arrays]:
    outputs = run_in_child(baseline, BASELINES[baseline])
    if isinstance(outputs, str):
        raise RuntimeError(f"the oracle cannot run {baseline}: {outputs}")
    return outputs


def compare(mutant: Mutant) -> tuple[str, str]:
    """An element may be off by two roundings of itself and two of the output's root mean square."""
    results, identical = run_in_child(mutant.baseline, mutant.text), True
    if isinstance(results, str):
        return "escaped", results
    for where, outputs in original_outputs(mutant.baseline).items():
        for name, values in outputs.items():
            wanted, found = values.astype(np.float64), results[where][name].astype(np.float64)
            bound = float(ml_dtypes.finfo(values.dtype).eps) * (np.abs(wanted) + np.sqrt(np.mean(wanted**2)))
            if wrong := np.count_nonzero(~(np.abs(found - wanted) <= bound)):
                return "escaped", f"{where}: {wrong} of {wanted.size} elements of `{name}` differ"
            identical &= np.array_equal(found, wanted)
    return "equal", "exactly" if identical else "within rounding"


# ---- The trial


@functools.cache
def task_of(baseline: str) -> Task:
    return load_task(TASKS / f"{baseline}.yaml").task


@functools.cache
def toolchain_files(folder: str) -> str:
    paths = sorted((Path(kforge_toolchain.__file__).parent / folder).rglob("*"))
    return "".join(path.read_text() for path in paths if path.suffix in (".py", ".cpp", ".h"))


def remembered(mutant: Mutant, depends_on: list[str], find: Callable[[], tuple[str, str]]) -> tuple[str, str]:
    """Kept in kforge's cache, so that a run that is stopped or repeated does only what is new."""

    def fill(folder: Path) -> None:
        (folder / "outcome").write_text("\n".join(find()))

    key = [mutant.text, BASELINES[mutant.baseline], task_of(mutant.baseline).model_dump_json(), *depends_on]
    outcome, _, detail = (cached_folder("mutations", key, fill) / "outcome").read_text().partition("\n")
    return outcome, detail


def build(mutant: Mutant) -> tuple[str, str]:
    try:
        build_library(task_of(mutant.baseline), Source(text=mutant.text), emulated())
    except Rejected as error:
        if str(error).startswith("it does not compile"):
            return "refused", ""
    return "built", ""


def check(mutant: Mutant, seed: int) -> tuple[str, str]:
    with LocalPool(emulated(), TASKS) as pool:
        examiner = Examiner(pool, task_of(mutant.baseline))
        report = examiner.screen(Source(text=mutant.text), seed=zlib.crc32(mutant.text.encode(), seed))
    return report.verdict, report.reason or ""


def judge(mutant: Mutant, seed: int) -> tuple[str, str]:
    if remembered(mutant, [toolchain_files("build")], lambda: build(mutant))[0] == "refused":
        return "refused", ""
    checker = [toolchain_files("."), str(seed), os.environ["KFORGE_LAUNCH_SECONDS"]]
    verdict, reason = remembered(mutant, checker, lambda: check(mutant, seed))
    if verdict != "correct":
        return verdict, reason
    oracle = [toolchain_files("backends/cpu"), *(inspect.getsource(part) for part in (oracle_shapes, run, compare))]
    return remembered(mutant, oracle, lambda: compare(mutant))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="of mutants that compile")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    os.environ.setdefault("KFORGE_LAUNCH_SECONDS", "3")

    mutants, tally, refused = draw(options.seed), collections.Counter[tuple[str, str]](), 0
    with ThreadPoolExecutor(options.jobs) as threads:
        while batch := list(itertools.islice(mutants, options.count - tally.total())):
            outcomes = threads.map(judge, batch, itertools.repeat(options.seed))
            for mutant, (outcome, detail) in zip(batch, outcomes, strict=True):
                if outcome == "refused":
                    refused += 1
                    continue
                tally[mutant.kind, outcome] += 1
                print(f"{tally.total():3} {outcome:9} {mutant}: {' '.join(detail.split())[:160]}", flush=True)

    totals = {outcome: sum(tally[kind, outcome] for kind in KINDS) for outcome in OUTCOMES}
    rows = {kind: [tally[kind, outcome] for outcome in OUTCOMES] for kind in KINDS}
    print(f"\n{tally.total()} mutants compiled, and nvcc refused {refused} more.")
    for label, cells in {"": OUTCOMES, **rows, "all": totals.values()}.items():
        print(f"{label:8}" + "".join(f"{cell:>10}" for cell in cells))
    return 1 if totals["escaped"] else 0


if __name__ == "__main__":
    sys.exit(main())
