"""`kforge report`: a run as one page."""

from pathlib import Path

from kforge.record.folder import read_history, write_whole
from kforge.record.pair import read_pair
from kforge.record.pair_folder import read_halves
from kforge.record.pair_result import pair_result_of
from kforge.record.report.page import SIGNATURE, page
from kforge.record.report.pair import pair_page
from kforge.workflows.show import existing_folder, one_run
from kforge_toolchain.errors import InputError

_NAME = "report.html"


def report(run: Path, out: Path | None = None) -> Path:
    """Gives the file that it wrote. `out` is that file, or an existing folder for it."""
    folder = one_run(existing_folder(run))
    html, path = _page(folder), (out or folder).absolute()
    try:
        path = path / _NAME if path.is_dir() else path
        if path.exists() and not _is_report(path):
            raise InputError(f"{path}: this file exists, and is not a report of kforge. Name another with --out")
        write_whole(path.resolve(), html)
    except OSError as error:
        raise InputError(f"{path}: cannot write the report here: {error.strerror}. Use --out") from None
    return path


def _page(folder: Path) -> str:
    if not (pair := read_pair(folder)):
        return page(folder, read_history(folder))
    histories = read_halves(pair)
    return pair_page(pair, histories, pair_result_of(pair, histories, folder.name))


def _is_report(path: Path) -> bool:
    """An empty file counts, as it holds nothing to lose."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) in (SIGNATURE.encode(), b"")
