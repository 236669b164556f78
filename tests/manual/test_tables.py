"""scripts/tables.py, on made-up benches."""

import runpy

import pytest

from kforge.bench.problems import ProblemBench
from kforge.bench.result import Bench, ShapeBench, TaskBench
from kforge_toolchain.outcomes import Entry, PeerTimings
from support import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/tables.py"))
PAGE = "Before.\n\n<!-- {} -->\nold\n<!-- end -->\n\nAfter.\n"


def task(name, model="builtin", **shapes):
    def shape(times):
        entries = {contender: Entry(samples_us=(us,) * 9) for contender, us in times.items()}
        return ShapeBench.of({"N": 8}, 5, PeerTimings(entries=entries))

    return TaskBench(task=name, model=model).with_shapes({key: shape(times) for key, times in shapes.items()})


def bench(*tasks, device="Card A"):
    facts = {"date": "2026-01-02T03:04:05", "out": "", "arch": "sm_90a", "mode": "back-to-back", "versions": {}}
    return Bench(command="kforge bench suite", device=device, tasks=tasks, **facts)


def written(tmp_path, marker, *benches):
    page, files = tmp_path / "page.md", [tmp_path / f"{number}.json" for number in range(len(benches))]
    page.write_text(PAGE.format(marker))
    for file, each in zip(files, benches, strict=True):
        file.write_text(each.model_dump_json())
    SCRIPT["main"]([*map(str, files), "--page", str(page)])
    return page.read_text()


def test_it_writes_wins_and_losses_with_their_gpu_and_command(tmp_path):
    mlp = task("mlp", wide={"kforge": 10, "eager": 40, "compile": 20}, narrow={"kforge": 10, "eager": 8})
    text = written(tmp_path, "times by builtin: mlp", bench(mlp))
    assert text == PAGE.format("times by builtin: mlp").replace(
        "old\n",
        """
| task | kforge | eager | compile | max-autotune | floor | over the fastest PyTorch |
| --- | ---: | ---: | ---: | ---: | ---: | ---: |
| `mlp`, wide | 10.0 | 40.0 | 20.0 | - | 5.0 | 2.00x [2.00, 2.00] |
| `mlp`, narrow | 10.0 | 8.0 | - | - | 5.0 | slower 0.80x [0.80, 0.80] |

Card A, back-to-back mode, 2026-01-02: `kforge bench suite`

""",
    )
    assert SCRIPT["rewrite"](text, [bench(mlp)]) == text


def test_a_mean_has_its_worst_shape_and_each_task_its_latest_bench(tmp_path):
    old, other = (task(name, main={"kforge": 10, "eager": 90}) for name in ("gemm", "other"))
    new = task("gemm", a={"kforge": 10, "eager": 80, "cublaslt": 10}, b={"kforge": 10, "eager": 5, "cublaslt": 10})
    text = written(tmp_path, "means by builtin: gemm other", bench(old, other), bench(new, device="Card B"))
    assert "| `gemm` | 2 | 2.00x [2.00, 2.00] | 0.50x | tie 1.00x [1.00, 1.00] | 1.00x |" in text
    assert "| `other` | 1 | 9.00x [9.00, 9.00] | 9.00x | - | - |" in text
    assert "- `gemm`: Card B" in text and "- `other`: Card A" in text


@pytest.mark.parametrize(
    "second",
    [
        TaskBench(task="b", model="builtin", error="it was rejected"),
        task("b", one={"kforge": 10, "eager": 20}, two={"kforge": 10}),
        task("b", model="manual", main={"kforge": 10, "eager": 20}),
    ],
    ids=["failed", "a shape without PyTorch", "another Coder"],
)
def test_a_table_stays_unless_all_of_it_was_measured(second, tmp_path, capsys):
    first = task("a", main={"kforge": 10, "eager": 20})
    assert written(tmp_path, "times by builtin: a b", bench(first, second)) == PAGE.format("times by builtin: a b")
    assert "no times beside PyTorch for b" in capsys.readouterr().out


def test_a_level_counts_its_fallbacks_and_comes_from_a_finished_bench(tmp_path):
    problem, marker = ProblemBench(level="level1", minutes=2), "levels by builtin: level1"
    won = task("a", main={"kforge": 10, "eager": 40}).model_copy(update={"problem": problem})
    begun = bench().with_task(won, {}).with_task(TaskBench(task="b", problem=problem, error="unreadable"), {})
    assert written(tmp_path, marker, begun) == PAGE.format(marker)
    text = written(tmp_path, marker, begun.model_copy(update={"finished": True}))
    assert "| level1 | 2 | 1 | 1 | 2.00x | 0 | 50% | 50% | 50% | 4 |" in text
    assert "Card A, back-to-back mode, 2026-01-02: `kforge bench suite`" in text


def test_it_names_a_file_that_is_no_bench(tmp_path, capsys):
    (tmp_path / "bench.json").write_text("[]")
    with pytest.raises(SystemExit, match="2"):
        SCRIPT["main"]([str(tmp_path / "bench.json")])
    assert "bench.json is not the bench.json of `kforge bench`" in capsys.readouterr().err


def test_it_finds_every_marked_table_of_the_manual():
    page = SCRIPT["PAGE"].read_text()
    kinds = [match["kind"] for match in SCRIPT["TABLE"].finditer(page)]
    assert 2 * len(kinds) == page.count("<!--") and set(kinds) == set(SCRIPT["KINDS"])
