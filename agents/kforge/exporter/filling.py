"""Fills the templates of an export's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from kforge.exporter.formulas import to_cpp
from kforge.runs.text.markdown import inline

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters.update(inline=inline, cpp=to_cpp, bits=lambda value: hex(int(np.float32(value).view(np.uint32))))


def fill(template: str, facts: Mapping[str, Any]) -> str:
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(facts)
