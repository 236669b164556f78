"""Reads and writes a pair's folder as a whole."""

import re
import threading
from collections.abc import Mapping
from pathlib import Path

from kforge.record.folder import append_to, open_log, read_history, write_whole
from kforge.record.history import History
from kforge.record.pair import Paired, PairEvent, PairRun, read_pair
from kforge.record.pair_result import pair_result_of
from kforge.record.pair_text import pair_transcript
from kforge.record.result import PairResult
from kforge.record.types import HALVES, Half
from kforge_toolchain.build.nvcc import gencode
from kforge_toolchain.device import DEFAULT_ARCH

BEST = "best.cu"


def best_of(pair: PairRun) -> str | None:
    """Both halves' leaders as one file, in which a macro selects the half. None until each has one."""
    if not pair.chosen:
        return None
    try:
        forward, backward = ((pair.run_of(half) / BEST).read_text(encoding="utf-8") for half in HALVES)
    except (OSError, UnicodeError):
        return None
    return (
        f"#ifndef KFORGE_BACKWARD\n\n{forward}\n\n"
        f"#else  // KFORGE_BACKWARD\n\n{backward}\n\n#endif  // KFORGE_BACKWARD\n"
    )


def is_best(text: str, pair: PairRun) -> bool:
    """Whatever the comment at its top says."""
    return re.sub(r"\A(//.*\n)*", "", text) == best_of(pair)


def _how_to_build(pair: PairRun, arch: str) -> str:
    nvcc = f"nvcc -std=c++17 -O3 {gencode(arch)} -c"
    return (
        "// The two kernels of a training step, which are built one at a time:\n"
        f"//   {nvcc} -I{pair.forward.name}/include {BEST}\n"
        f"//   {nvcc} -I{pair.backward.name}/include -DKFORGE_BACKWARD {BEST}\n"
    )


def read_halves(pair: PairRun) -> dict[Half, History]:
    """Empty until the run has chosen what to save."""
    return {half: read_history(pair.run_of(half)) for half in HALVES if pair.chosen}


class PairWriter:
    """The one writer of a pair's own log, `result.json`, `transcript.md` and `best.cu`."""

    def __init__(self, folder: Path, paired: Paired | None = None) -> None:
        """Opens the folder's run, or with `paired` begins it. That is written together with the first events."""
        self._log, self._unwritten = open_log(folder), [paired] if paired else []
        self._lock = threading.Lock()  # a pool's notes come from its own threads
        pair = PairRun(folder.absolute(), paired) if paired else read_pair(folder.absolute())
        assert pair
        self.pair = pair

    def log(self, *events: PairEvent) -> None:
        with self._lock:
            append_to(self._log, [*self._unwritten, *events])
            self._unwritten = []
            for event in events:
                self.pair.add(event)

    def derive(self, histories: Mapping[Half, History]) -> PairResult:
        """Writes the derived files, and gives the result with the folder's whole path."""
        folder = self.pair.folder
        result = pair_result_of(self.pair, histories, folder.name)
        write_whole(folder / "result.json", result.model_dump_json(indent=2) + "\n")
        write_whole(folder / "transcript.md", pair_transcript(self.pair, histories, result))
        if best := best_of(self.pair):
            write_whole(folder / BEST, _how_to_build(self.pair, result.arch or DEFAULT_ARCH) + best)
        else:
            (folder / BEST).unlink(missing_ok=True)
        return result.model_copy(update={"run": str(folder)})

    def close(self) -> None:
        self._log.close()
