"""Names for what a module holds and computes, as a task may spell them."""

import builtins
import itertools
import re

from kforge_toolchain.task.backward import gradient_name
from kforge_toolchain.task.names import name_problem


class Names:
    """Gives no name twice, nor one that the gradient of another would have."""

    def __init__(self, *taken: str) -> None:
        self._taken = {"torch", "F", "nn", *taken}

    def fresh(self, wanted: str, *others: str) -> str:
        """The first of these that is free, else `wanted` with a number. `fc1.weight` becomes `fc1_weight`."""
        word = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[-56:] or "t"
        word = f"layer{word}" if word[0].isdigit() else word
        word += "_" * bool(name_problem(word) or (word in vars(builtins) and word != "input"))
        numbered = (f"{word}{'_' * word[-1].isdigit()}{number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([word], others, numbered) if self._is_free(each))
        self._taken.add(name)
        return name

    def _is_free(self, name: str) -> bool:
        clashes = name in self._taken or gradient_name(name) in self._taken
        return not clashes and name not in map(gradient_name, self._taken)
