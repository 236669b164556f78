import textwrap

import pytest

from kforge_toolchain.errors import InputError
from kforge_toolchain.task import load_task


@pytest.fixture
def load(tmp_path):
    """Loads a task from its text."""

    def load(text):
        path = tmp_path / "task.yaml"
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return load_task(path)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message that a task's text is refused with, from its line number on."""

    def refusal(text):
        with pytest.raises(InputError) as caught:
            load(text)
        file, _, message = str(caught.value).partition(":")
        assert file == str(tmp_path / "task.yaml")
        return message

    return refusal
