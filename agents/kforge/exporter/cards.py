"""The kernels of one task in an export: which cards each serves, and where its files lie."""

from collections.abc import Sequence
from dataclasses import dataclass

from kforge.exporter import portable
from kforge.exporter.winner import Winner
from kforge_toolchain.build.nvcc import gencode
from kforge_toolchain.device import CAPABILITIES, emulated
from kforge_toolchain.source import Source

INCLUDE = "include"


@dataclass(frozen=True)
class Kernel:
    """`folder` holds its two .cu files, and `include` its headers. Both are seen from the folder of its pass.

    The portable kernel has no `winner`, and serves every card from `portable.OLDEST` on that no other does.
    """

    source: Source
    winner: Winner | None
    folder: str
    include: str
    serves: tuple[int, ...] = ()

    @property
    def capability(self) -> int:
        return self.winner.device.capability if self.winner else portable.OLDEST

    def gencode(self, sm: str) -> str:
        """`sm` is an expression for the card's capability. A winner keeps to the PTX that was checked."""
        if not self.winner:
            return gencode(f"sm_{sm}")
        return gencode(self.winner.device.arch, sm if self.serves[1:] else None)


class Headers:
    """One copy for all of an export's kernels. `root` is the way from a pass's folder to the export's."""

    def __init__(self, root: str = "") -> None:
        self.root, self.texts = root, dict[str, str]()

    def place(self, source: Source, folder: str) -> str:
        """Headers of two releases do not compile together, so a kernel that disagrees on one keeps all its own."""
        if any(self.texts.get(path, text) != text for path, text in source.headers.items()):
            return folder + INCLUDE
        self.texts |= source.headers
        return self.root + INCLUDE


def kernels_of(winners: Sequence[Winner], headers: Headers) -> list[Kernel]:
    """The winners are of different architectures. The first one's files lie in the pass's own folder."""
    found: list[Kernel] = []
    for winner in winners:
        folder, own = f"sm_{winner.device.capability}/" * bool(found), winner.device.capability
        others = (each for each in CAPABILITIES if each != own and _nearest(winners, each) is winner)
        found.append(Kernel(winner.source, winner, folder, headers.place(winner.source, folder), (own, *others)))
    if source := winners[0].prepared.portable:
        found.append(Kernel(source, None, "portable/", headers.place(source, "portable/")))
    return found


def _nearest(winners: Sequence[Winner], capability: int) -> Winner | None:
    """That card's own. Else the newest of Ampere's or Ada's whose instructions and shared memory it has."""

    def fits(winner: Winner) -> bool:
        own, room = winner.device.capability, emulated(f"sm_{capability}").shared_bytes_per_block
        is_plain = portable.OLDEST <= own < 90
        return own == capability or (is_plain and own < capability and winner.device.shared_bytes_per_block <= room)

    return max(filter(fits, winners), key=lambda each: each.device.capability, default=None)
