import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kforge_toolchain.errors import InputError
from kforge_toolchain.task import Task, is_valid, load_task, review_task

TASK = """\
name: layer
dtype: float32
shapes:
  main: {M: 64, K: 32, N: 16}
  tall: {M: 4096, K: 8, N: 16}
inputs:
  x: [M, K]
  w: {shape: [N, K], scale: 0.02}
  ids: {shape: [M], dtype: int32, range: [0, N]}
scalars: {gain: 2}
outputs:
  result: [M, N]
  picked: [M]
constraints:
  - K % 8 == 0
reference: |

  result = gain * x @ w.T
  picked = result[np.arange(M), ids]
"""


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("inputs:", "input:", 6, "unknown key 'input' in the task file; did you mean 'inputs'?"),
        ("scale:", "sacle:", 8, "unknown key 'sacle' in input 'w'; did you mean 'scale'?"),
        ("name: layer", "name: ../up", 1, "'../up' cannot be part of a folder's name"),
        ("name: layer", "format: 2\nnovel: 1", 1, "format '2', and this kforge reads format 1; upgrade kforge"),
        ("name: layer", "dtype: half", 2, "'dtype' is repeated, first on line 1"),
        ("name: layer", "name: !include x", 1, "the tag '!include' is not supported"),
        ("name: layer", "description: note: this", 1, "put quotes around text with a colon"),
        ("name: layer", 'baseline: "..\\kernels\\k.cu"', 1, "use single quotes, or / in a path"),
        ("name: layer", "baseline: C:\\k.cu", 1, "write it relative to the task file"),
        ("name: layer", "tolerance: {reslt: 0.1}", 1, "'reslt', which is no output; did you mean 'result'?"),
        ("name: layer", "tolerance: -1", 1, "`tolerance` is -1; give a relative error"),
        ("name: layer", "allow: [library]", 1, "did you mean 'libraries'?"),
        ("name: layer", "deterministic: always", 1, "'always'; write true or false"),
        ("name: layer", "name: a\x07", 1, "U+0007 is not allowed"),
        ("float32", "flaot32", 2, "did you mean 'float32'?"),
        ("float32", "float64", 2, "no supported type; choose from float32, float16, bfloat16"),
        ("float32", "int32", 2, "must be float32, float16 or bfloat16"),
        ("dtype: float32", "", 7, "input 'x' has no type"),
        ("M: 64", "M: 0", 4, "dimension 'M' of shape 'main' is '0'; give a whole number from 1 to 2147483647"),
        ("M: 64", "M: 2**31", 4, "give a whole number"),
        ("M: 64", "M: 6.5", 4, "give a whole number"),
        ("M: 64", "M:64", 4, "dimension 'M:64' has no value; write `name: value`"),
        ("4096", "4,096", 5, "no comma inside a number"),
        ("K: 8,", "k: 8,", 5, "dimension 'k', which the first shape lacks; did you mean 'K'?"),
        ("K: 8,", "", 5, "shape 'tall' lacks the dimension 'K'"),
        ("K: 8,", "K: 9,", 15, "shape 'tall' (K=9) breaks the constraint 'K % 8 == 0'"),
        ("  x: [M, K]", "\tx: [M, K]", 7, "YAML does not allow a tab here; use spaces"),
        ("[M, K]", "[M, K", 7, "close each bracket"),
        ("[M, K]", "[M, k]", 7, "unknown dimension 'k' in input 'x'; did you mean 'K'?"),
        ("[M, K]", "[M, K/2]", 7, "use // for whole numbers"),
        ("[M, K]", "[M, K - 8]", 7, "axis 'K - 8' of input 'x' is 0 at shape 'tall'"),
        ("[M, K]", "M x K", 7, "input 'x' needs a list of axes"),
        ("  x:", "  new:", 7, "input 'new' is a keyword of C++; rename it"),
        ("  x:", "  lambda:", 7, "input 'lambda' is a keyword of Python"),
        ("  x:", "  stream:", 7, "input 'stream' is reserved"),
        ("  x:", "  x.1:", 7, "input 'x.1' is not a valid name"),
        ("  x:", "  M:", 7, "input 'M' has the name of the dimension 'M' on line 4"),
        ("  picked:", "  gain:", 13, "output 'gain' has the name of the scalar 'gain' on line 10"),
        ("  picked:", "  x:", 13, "output 'x' is float32 [M], but the input on line 7 is float32 [M, K]"),
        ("0.02", "small", 8, "`scale` of input 'w' is 'small', which is no number"),
        ("scale: 0.02", "from: np.maximum(w, 0)", 8, "put quotes around a value that has a comma"),
        ("scale: 0.02", "from: ww", 8, "name 'ww' is not defined; did you mean 'w'?"),
        ("scale: 0.02", "from: w.T", 8, "it gives the shape [8, 5], and must give [5, 8]"),
        ("scale: 0.02", "from: w * np.random.default_rng().random()", 8, "gives other values each time"),
        ("scale: 0.02", "range: [0, 1]", 8, "is only for integers"),
        (", range: [0, N]", "", 9, "input 'ids' holds integers and needs their range"),
        ("[0, N]", "[16, N]", 9, "is [16, 16) at shape 'main'"),
        ("int32, range: [0, N]", "int8, range: [0, M]", 9, "[0, 4096) at shape 'tall'"),
        ("gain: 2", "gain: 1e99", 10, "does not fit a float32"),
        ("picked: [M]", "picked: {shape: [M], scale: 2}", 13, "is only for inputs"),
        ("picked: [M]", "picked: {shape: [M], dtype: int32}", 19, "to fractions, but it is int32"),
        ("picked: [M]", "picked: [M, 1]", 19, "they differ by an axis of 1"),
        ("% 8 == 0", "% 8", 15, "must be a condition"),
        ("% 8 == 0", "= 8", 15, "compare with =="),
        ("K % 8", "K % (N - 16)", 15, "divides by zero at shape 'main'"),
        ("picked =", "pickd =", 13, "the reference never sets the output 'picked'; did you mean 'pickd'?"),
        ("result: [M, N]", "result: [N, M]", 18, "in the shape [11, 5], but [N, M] is [5, 11] at M=11, K=8, N=5; is"),
        ("gain * x", "gian * x", 18, "name 'gian' is not defined; did you mean 'gain'?"),
        ("gain * x", "exp(x)", 18, "did you mean 'np.exp'?"),
        ("np.arange", "np.arnage", 19, "did you mean 'arange'?"),
        ("w.T", "w", 18, "the reference fails at M=11, K=8, N=5: ValueError: matmul"),
        ("w.T", "w.T)", 18, "the reference is not valid Python: SyntaxError: unmatched ')'"),
        ("w.T", "w.T\n  return result", 19, "'return' outside function"),
        ("w.T", "w.T\n  raise SystemExit(3)", 19, "SystemExit: 3"),
        ("w.T", "w.T * (np.random.rand(M, N) > 0.01)", 18, "the reference is random"),
        ("result[np.arange(M), ids]", "None", 19, "sets the output 'picked' to a NoneType"),
        ("reference: |", "reference: >", 16, "write `reference: |`"),
        ("ids]\n", "ids]\n---\nname: other\n", 21, "a second document starts here"),
        (TASK, "# nothing\n", 1, "the task file is empty"),
        (TASK, "name: alone", 1, "the task has no `shapes`"),
        (TASK, "a: " + "[" * 5000, 1, "values nest more than 64 deep"),
        (TASK, "a: &a [*a]", 1, "lies inside its own anchor"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_gets_its_line_and_a_remedy(refusal, old, new, line, words):
    assert old in TASK
    message = refusal(TASK.replace(old, new, 1))
    assert message.startswith(f"{line}: ")
    assert words in message


def test_aliases_are_measured_without_expanding_them(refusal):
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 30)]
    assert refusal("\n".join(["x-0: &a0 1", *levels])).startswith("6: there are over 20000 values")


def test_files_that_cannot_be_a_task(refusal, tmp_path):
    assert refusal(TASK + "#" * 300_000) == " a task file may have at most 256 KiB"
    assert refusal("PK\3\4\0\0") == " this task file is not text, or is in a rare encoding: save it as UTF-8"
    with pytest.raises(InputError, match=r"absent\.yaml: cannot read this task file: No such file"):
        load_task(tmp_path / "absent.yaml")


PIECES = [
    *"[]{}:,-?&*!|>'\"#%\t\n\\ ",
    *("", "~", "[]", "{}", "[[M]]", "{a: b}", "&a", "*a", "<<: ", "!!set ", '"\\ud800"', '"\\0"', '"\\U99999999"'),
    *("0", "-1", "1e9999", "9" * 5000, ".nan", ".inf", "2**2**2**2**2", "M**M", "M // 0", "min()", "M > 1", "-" * 400),
    *("x", "M", "N", "ids", "file", "key", "from", "range", "scale", "shape", "uint8", "baseline", "tolerance", "é"),
]


@settings(derandomize=True, database=None, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 9999), st.sampled_from(PIECES) | st.text(max_size=3)), min_size=1, max_size=3))
def test_no_edit_gives_a_traceback(tmp_path, edits):
    head, _, reference = TASK.partition("reference: |")
    tokens = re.findall(r"[\w.]+|\[[^]]*]|\{[^}]*}|\W" if edits[0][0] % 4 == 0 else r"[\w.]+|\W", head)
    places = [at for at, token in enumerate(tokens) if token != " "]
    for at, piece in edits:
        tokens[places[at % len(places)]] = piece
    path = tmp_path / "task.yaml"
    path.write_text(f"{''.join(tokens)}reference: |{reference}", encoding="utf-8")
    try:
        loaded = load_task(path)
    except InputError as error:
        no_text = ": this task file is not text, or is in a rare encoding: save it as UTF-8"
        assert re.fullmatch(rf"{re.escape(str(path))}(:\d+: [^\n]+; [^\n]+|{no_text})", str(error))
    else:
        assert Task.model_validate_json(loaded.task.model_dump_json()) == loaded.task
        assert all(is_valid(loaded.task, sizes) for sizes in loaded.task.shapes.values())
        assert isinstance(review_task(loaded), list)
