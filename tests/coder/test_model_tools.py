"""A model that uses the tools, through both APIs and through text, on a simulated GPU."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from endpoint import ADVICE, calls, chunk, completion, endpoint, error, text_of, whole
from kforge.llm.chat import Reader
from kforge.runs.folder import read_history, source_of
from kforge_toolchain import jobs
from simulated_gpu import PlannedPool, ProfiledPool, SimulatedPool, kernel, kernels, optimize, resume
from support import ROOT, events, quick_kforge

JUDGE = [calls(text=json.dumps(ADVICE))]


def write(fate):
    return "write", {"text": kernel(fate)}


def edit(old, new):
    return "edit", {"old": f"// {old}", "new": f"// {new}"}


def used(result, *fields):
    return [tuple(each[field] for field in fields) for each in events(result.run, "used")]


def best(result):
    return Path(result.run, "best.cu").read_text()


def one_round(folder, script, pool=None, has_chat=True, **options):
    with endpoint(script, JUDGE) as server:
        server.has_chat = has_chat
        result = optimize(folder, server, pool, **{"max_rounds": 1, "judge_model": "builtin", **options})
    return result, [request for request, _ in server.requests]


MENDING = [
    calls(write("fails build"), "check"),
    calls(edit("fails build", "50 us"), "check", text="A typo."),
    calls(("profile", {"shape": "main"}), ("read", {"name": "arch/sm90.cuh"})),
    calls(("submit", {"summary": "Wider loads."})),
]


@pytest.mark.parametrize(
    "reply",
    [
        calls(edit("100 us", "90 us"), ("skip", {"reason": "At the floor."})),
        calls(text="```tools\nskip At the floor.\n```"),
    ],
)
def test_a_skipped_attempt_costs_one_reply_and_is_a_round_without_a_gain(tmp_path, reply):
    result, requests = one_round(tmp_path, [reply] * 4, max_rounds=9)
    assert (result.rounds, len(requests), result.stop_reason, result.winner) == (4, 4, "plateau", 0)
    assert "Tool skip: At the floor." in Path(result.run, "transcript.md").read_text()
    assert "as it saw no gain to be had" in text_of(requests[-1])


@pytest.mark.parametrize(("fate", "winner"), [("50 us", 1), ("500 us", 0)])
def test_a_skip_hands_in_a_checked_version_only_if_it_was_faster(tmp_path, fate, winner):
    result, _ = one_round(tmp_path, [calls(write(fate), "check", write("fails build"), "skip")])
    assert result.winner == max(read_history(Path(result.run)).candidates) == winner


@pytest.mark.parametrize("has_chat", [True, False])
def test_one_attempt_mends_a_compile_error_checks_profiles_and_submits(tmp_path, has_chat):
    pool = ProfiledPool()
    result, requests = one_round(tmp_path, MENDING, pool, has_chat)
    assert (result.rounds, result.winner, result.speedup, result.tool_calls) == (1, 1, 2, 7)
    assert [tool for tool, ok in used(result, "tool", "ok") if not ok] == ["check"]
    told = text_of(requests[-1])
    for words in (
        "a fault in build",
        "2.00x",
        "took main 100.0 µs",
        "kernel.cu:2: v = x[i];",
        "LDG.E",
        "struct Mbarrier",
    ):
        assert words in told
    assert len([job for job in pool.jobs if isinstance(job, jobs.Time)]) == 4  # baseline, check, candidate, audit
    assert events(result.run, "proposed")[1]["candidate"]["changes"][0] == "Wider loads."
    transcript = Path(result.run, "transcript.md").read_text()
    assert all(words in transcript for words in ("Tool check: It is correct", "-// 100 us\n+// 50 us"))
    shown = quick_kforge("show", result.run, "--round", 1).stdout
    assert all(words in shown for words in ("- profile main: It is correct", 'submit {"summary"'))

    sent = [request["messages" if has_chat else "input"] for request in requests]
    assert all(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(sent))
    assert all(request["tools"] == requests[0]["tools"] for request in requests)
    if has_chat:
        made = [call["id"] for each in sent[-1] for call in each.get("tool_calls", ())]
        answered = [each["tool_call_id"] for each in sent[-1] if each["role"] == "tool"]
    else:
        kinds = ("function_call", "function_call_output")
        made, answered = ([each["call_id"] for each in sent[-1] if each.get("type") == kind] for kind in kinds)
        assert sent[1][1] == {
            "type": "reasoning",
            "id": "rs_call1_",
            "summary": [],
            "encrypted_content": "sealed call1_",
        }
    assert (len(made), made) == (6, answered)

    replayed = optimize(tmp_path, replay=result.run, pool=ProfiledPool())
    assert (used(replayed, "tool", "output"), best(replayed)) == (used(result, "tool", "output"), best(result))


def test_no_tool_promotes_or_meets_the_audit_and_none_tells_a_seed(tmp_path):
    pool = SimulatedPool()
    script = [calls(write("20 us"), "check", write("60 us, fails sanitizers"), "profile"), calls("submit")]
    result, requests = one_round(tmp_path, script, pool)
    assert (result.winner, result.speedup) == (0, 1)
    assert {job.source.text for job in pool.jobs if job.stage == "audit"} == {kernel("100 us")}
    assert all(job.strict for job in pool.jobs if isinstance(job, jobs.Check) and "100 us" not in job.source.text)
    assert not any(str(job.seed) in text_of(requests[-1]) for job in pool.jobs if hasattr(job, "seed"))


def test_when_the_steps_are_spent_the_fastest_checked_version_is_handed_in_and_so_in_a_replay(tmp_path):
    script = [calls(write("50 us"), "check"), calls(write("70 us"), "check", write("fails build"), "check")]
    result, requests = one_round(tmp_path, script, max_steps=5)
    assert (len(requests), result.tool_calls, best(result)) == (2, 5, kernel("50 us"))
    assert used(result, "run", "output")[-1] == (False, "Not run, as no step is left.")
    assert best(optimize(tmp_path, replay=result.run, pool=SimulatedPool("cpu"))) == kernel("50 us")


def test_the_last_replys_edits_are_all_made(tmp_path):
    script = [calls(edit("100 us", "90 us"), edit("90 us", "70 us"), edit("70 us", "50 us"), "submit")]
    assert one_round(tmp_path, script, max_steps=1)[0].speedup == 2


def test_a_replys_edits_are_one_step(tmp_path):
    script = [calls(edit("100 us", "90 us"), edit("90 us", "70 us")), calls(edit("70 us", "50 us"), "check", "build")]
    result, _ = one_round(tmp_path, script, max_steps=3)
    told = [output.rpartition("\n")[2] for (output,) in used(result, "output")]
    assert told == [*(f"Steps left: {left}." for left in (2, 2, 1, 0)), "Not run, as no step is left."]


def test_a_model_that_only_reads_is_stopped(tmp_path):
    result, requests = one_round(tmp_path, [calls("read")], max_steps=4)
    assert len(requests) == 4
    assert "used up its steps" in events(result.run, "declined")[0]["reason"]


def test_when_the_money_ends_what_has_passed_a_check_is_not_lost(tmp_path):
    script = [calls(write("50 us"), "check"), calls("read")]
    result, requests = one_round(tmp_path, script, price="100,0", max_cost=2.5, max_rounds=5)
    assert (len(requests), result.stop_reason, result.speedup) == (2, "cost", 2)


def test_a_cheap_last_reply_does_not_pass_for_the_cost_of_the_next_attempts_first(tmp_path):
    def costing(tokens, text):
        return whole(text, usage={"prompt_tokens": 10_000, "completion_tokens": tokens})

    dear = costing(10_000, f"```cpp\n{kernel('50 us')}\n```\n\n```tools\ncheck\n```")
    script = [dear, costing(10, "```tools\nsubmit\n```"), dear]
    result, requests = one_round(
        tmp_path, [costing(10, "```tools\nread\n```"), *script], price="0,100", max_cost=2.001, max_rounds=5
    )
    assert (len(requests), result.stop_reason, result.cost_usd) == (3, "cost", pytest.approx(1.002))


@pytest.mark.parametrize("header", ['"/home/user/notes"', "<cub/../../../notes>"])
def test_a_file_of_the_users_cannot_be_included(tmp_path, header):
    pool = SimulatedPool()
    result, _ = one_round(tmp_path, kernels(f"20 us\n#include {header}", "50 us\n#include <cub/cub.cuh>"), pool)
    assert (result.speedup, "is no header" in used(result, "output")[0][0]) == (2, True)
    assert not any("notes" in job.source.text for job in pool.jobs if hasattr(job, "source"))


def test_half_a_surrogate_pair_in_a_call_or_its_thoughts_does_not_stop_the_run(tmp_path):
    call = {"id": "\ud83d", "function": {"name": "read"}, "extra_content": {"a": "\ud83d"}}
    message = {"tool_calls": [call], "reasoning_details": [{"text": "\ud83d"}, "of another form"]}
    first = 200, json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls"}]})
    assert one_round(tmp_path, [first, *kernels("50 us")])[0].speedup == 2


def test_bad_calls_are_answered_and_later_calls_on_the_file_are_left_out(tmp_path):
    script = [
        calls(
            edit("absent", "x"), "check", ("read", {"name": "../../../../etc/passwd"}), ("read", {"name": "baseline"})
        ),
        calls("chekc"),
        calls(("write", '{"text": "cut')),
        calls(("edit", {"old": "x"})),
        calls(("profile", {"shape": "huge"})),
        calls(write("50 us")),
        completion("That is all."),
    ]
    result, requests = one_round(tmp_path, script)
    wanted = [
        "is not in the file",
        "Not run",
        "Nothing is named",
        "// 100 us",
        "did you mean 'check'?",
        "no JSON object",
    ]
    wanted += ["cannot take this new", "No shape is named 'huge'", "2 lines", "It compiles"]
    assert all(words in output for words, (output,) in zip(wanted, used(result, "output"), strict=True))
    made = (call for each in requests[-1]["messages"] for call in each.get("tool_calls", ()))
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in made)
    assert result.speedup == 2


def test_a_long_attempt_stays_bounded_and_keeps_its_prefix_between_recaps(tmp_path):
    script = [calls(write("50 us")), *[calls(("read", {"name": "kforge/arch/sm90.cuh"}))] * 22, calls("submit")]
    result, requests = one_round(tmp_path, script)
    texts = list(map(text_of, requests))
    breaks = [later for earlier, later in itertools.pairwise(texts) if not later.startswith(earlier)]
    assert max(map(len, texts)) < len(texts[0]) + 155_000
    assert 1 <= len(breaks) <= 2
    assert all(each.startswith(texts[0]) and kernel("50 us") in each for each in breaks)
    assert result.speedup == 2


def test_for_a_provider_that_needs_it_the_last_two_answers_are_marked_for_its_cache(tmp_path):
    _, requests = one_round(tmp_path, MENDING, model="claude-sonnet-4-6")
    results = [each for each in requests[-1]["messages"] if each["role"] == "tool"]
    assert ["cache_control" in json.dumps(each) for each in results] == [False, False, False, True, False, True]


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "registry.ollama.ai/library/small does not support tools"),
        error(400, '"auto" tool choice requires --enable-auto-tool-choice'),
        error(500, "tools param requires --jinja flag"),
        error(400, "Bad request"),
        error(404, "No endpoints found that support tool use."),
    ],
)
def test_without_function_calls_a_compile_error_is_answered_within_the_attempt(tmp_path, refusal):
    result, requests = one_round(tmp_path, [refusal, *kernels("fails build", "50 us")])
    assert ["tools" in request for request in requests] == [True, False, "Bad request" in refusal[1]]
    assert [each["role"] for each in requests[-1]["messages"]] == ["user", "assistant", "user"]
    assert "a fault in build" in requests[-1]["messages"][-1]["content"]
    assert (result.rounds, result.winner, result.speedup) == (1, 1, 2)


def test_a_file_that_never_compiles_goes_to_repair_after_three_tries(tmp_path):
    result, requests = one_round(tmp_path, kernels("fails build"))
    assert (len(requests), events(result.run, "evaluated")[1]["report"]["stage"]) == (3, "build")


def test_the_edits_of_a_reply_in_text_are_kept_all_or_none(tmp_path):
    def edits(*pairs):
        return completion("".join(f"<<<<<<< SEARCH\n// {a}\n=======\n// {b}\n>>>>>>> REPLACE\n" for a, b in pairs))

    result, _ = one_round(tmp_path, [edits(("100 us", "70 us"), ("absent", "")), edits(("100 us", "50 us"))])
    assert best(result) == kernel("50 us")


def test_relayed_through_files_builds_need_no_gpu_and_a_rounds_checks_share_one_trip(tmp_path):
    def reply(result, pool, *texts):
        for awaited, text in zip(result.waiting_for, texts, strict=True):
            Path(result.run, awaited.reply).write_text(text)
        return resume(result.run, pool)

    def asking(fate, tools):
        return f"```cpp\n{kernel(fate)}\n```\n\n```tools\n{tools}\n```"

    laptop, began = (
        SimulatedPool("cpu"),
        optimize(tmp_path, model="manual", judge_model="builtin", width=2, max_rounds=1),
    )
    here = resume(shutil.move(began.run, tmp_path / "laptop"), laptop)
    here = reply(here, laptop, asking("fails build", "check"), asking("40 us", "read kforge/queue.cuh 5\nprofile main"))
    assert "a fault in build" in Path(here.run, here.waiting_for[0].prompt).read_text()
    here = reply(here, laptop, asking("50 us", "check"))
    assert (here.waiting_for, here.message.count("asks to run it on a GPU")) == ((), 2)
    assert {type(job) for job in laptop.jobs} == {jobs.Build}
    back = resume(here.run, ProfiledPool())
    first, second = (Path(back.run, each.prompt).read_text() for each in back.waiting_for)
    assert ("2.00x" in first, "LDG.E" in second, kernel("40 us") in second) == (True, True, True)
    assert reply(back, ProfiledPool(), *["```tools\nsubmit\n```"] * 2).speedup == 2.5


def read(*deltas):
    reader = Reader("")
    for delta in deltas:
        reader.take(json.loads(chunk(**delta).removeprefix("data: ")))
    return reader.reply(ended=True)


@pytest.mark.parametrize(
    "facts", [[{"index": 0, "id": "a"}, {"index": 0, "id": "b"}], [{}, {}], [{"id": ""}, {"id": ""}]]
)
def test_calls_are_told_apart_where_a_server_gives_them_one_index_or_none(facts):
    functions = [{"name": "read", "arguments": {"name": "3"}}, {"name": "check", "arguments": ""}]
    reply = read(*({"tool_calls": [{"function": f, **each}]} for f, each in zip(functions, facts, strict=True)))
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [("read", '{"name": "3"}'), ("check", "{}")]
    assert len({each.id for each in reply.tool_calls}) == 2


def test_a_providers_reasoning_and_signatures_go_back_with_the_results(tmp_path):
    signature = {"google": {"thought_signature": "signed"}}
    details = [
        {"type": "reasoning.text", "index": 0, **each} for each in ({"text": "a"}, {"text": "b", "signature": "s"})
    ]
    call = {"index": 0, "id": "a", "function": {"name": "read"}, "extra_content": signature}
    stream = [chunk(reasoning_content=each["text"], reasoning_details=[each]) for each in details]
    _, requests = one_round(
        tmp_path, [(200, "".join([*stream, chunk("tool_calls", tool_calls=[call])])), *kernels("9 us")]
    )
    sent = requests[1]["messages"][1]
    assert (sent["reasoning_content"], sent["reasoning_details"]) == ("ab", [details[1] | {"text": "ab"}])
    assert sent["tool_calls"][0]["extra_content"] == signature


def test_a_stored_runs_compile_error_has_no_second_reply_and_replays_as_a_candidate(tmp_path):
    stored = read_history(run := ROOT / "runs/relayed/mlp_backward")
    texts = {number: source_of(run, stored, number).text for number in stored.candidates}
    (broken,) = (texts[number] for number in texts if stored.report(number).stage == "build")
    pool = PlannedPool(
        fault=lambda job: "a typo" if isinstance(job, jobs.Build) and job.source.text == broken else None
    )
    again = optimize(tmp_path, pool=pool, task="mlp_backward", baseline=None, replay=run)
    played = {path.read_text() for path in Path(again.run, "candidates").glob("[0-9]*.cu")}
    assert played >= {texts[each.id] for each in stored.candidates.values() if each.author == "manual"}
