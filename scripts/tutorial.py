"""Runs the shell blocks of docs/tutorial.md as they are written, in a temporary folder. It needs a GPU.

After the block that exports, the run is deleted, and kforge can be neither called nor imported.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).absolute().parent.parent / "docs"
HIDE_KFORGE = "import sys\nsys.modules.update(kforge=None, kforge_toolchain=None)\n"


def blocks(language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / "tutorial.md").read_text(), re.MULTILINE | re.DOTALL)


def script(scratch: Path) -> str:
    python, hidden = shlex.quote(sys.executable), shlex.quote(str(scratch / "hidden"))
    lines = ["set -euo pipefail", f'kforge() {{ {python} -m kforge "$@"; }}']
    for block in blocks("sh"):
        lines += [f"printf '\\n[%s s]\\n%s' $SECONDS {shlex.quote(block)}", block]
        if "kforge export" in block:
            lines += [
                'rm -r "$RUN"',
                'kforge() { echo "kforge is not installed here" >&2; return 127; }',
                f'python3() {{ PYTHONPATH={hidden}${{PYTHONPATH:+:$PYTHONPATH}} {python} "$@"; }}',
            ]
    return "\n".join([*lines, 'echo "The tutorial ran in $SECONDS s."'])


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        shutil.copytree(DOCS / "tutorial", scratch / "docs/tutorial")
        (scratch / "hidden").mkdir()
        (scratch / "hidden/sitecustomize.py").write_text(HIDE_KFORGE)
        paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.run(["bash", "-c", script(scratch)], cwd=scratch, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
