import json

import pytest

from endpoint import ADVICE, completion, endpoint
from kforge.loop.client import OpenAIClient, checked_url
from kforge.loop.replies import advice_in, kernel_in
from kforge_toolchain.errors import InputError, MachineError

DRAFT, FINAL = ('extern "C" void launch(int n) {\n  // ' + word + "\n}\n" for word in ("draft", "final"))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"<think>\n```cpp\n{DRAFT}```\n</think>\n```cuda\n{FINAL}```", FINAL),
        (f"```cpp\n{DRAFT}```\n</think>\n```\n{FINAL}```\nBuild it:\n```sh\nnvcc k.cu\n```", FINAL),
        (f"```cpp\n{DRAFT}```\nBetter:\n````cpp\n{FINAL}````\n```\nvoid launch(int n);\n```", FINAL),
        (f"```cpp\r\n{FINAL}```\r\n", FINAL),
        (f"```cpp\n{DRAFT}```\n</think>\nI give up.", None),
        (f"<think>\n```cpp\n{DRAFT}```\n", None),
        (f"```cpp\n{DRAFT}```\nBetter:\n```cpp\n{FINAL}", None),
        ("", None),
    ],
)
def test_the_last_complete_block_with_the_entry_point_is_taken(reply, expected):
    assert kernel_in(reply) == expected


def test_advice_is_found_among_other_text():
    assert advice_in(f'<think>{{"move": 1}}</think>Sure:\n```json\n{json.dumps(ADVICE)}\n```').move == "do_less"
    assert advice_in('{"bottleneck": "only this"}') is None
    assert advice_in('{"a":' * 10000) is None


def ask(*answers):
    with endpoint(answers) as server:
        return OpenAIClient("scripted", server.url).complete("hello")


def test_passing_errors_are_waited_out():
    assert ask((429, "{}"), (503, "{}"), completion("at last")).text == "at last"


def test_null_content_and_a_length_limit():
    reply = ask(completion(None, "length"))
    assert (reply.text, reply.cut_off, reply.reply_tokens) == ("", True, 10)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, "<html>Please sign in</html>"), "Please sign in"),
        ((200, '{"error": {"message": "no credit left"}}'), "no credit left"),
        ((200, '{"choices": []}'), "no chat completion"),
        ((200, "{broken"), "no chat completion"),
        ((404, '{"error": "no such model"}'), "Check --model"),
    ],
)
def test_what_is_no_completion_is_a_clear_error(answer, words):
    with pytest.raises(MachineError, match=words):
        ask(answer)


def test_a_dead_endpoint():
    with endpoint([completion("")]) as server:
        pass
    with pytest.raises(MachineError, match="cannot be reached"):
        OpenAIClient("scripted", server.url, retries=0).complete("hello")


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:secret@localhost/v1", "http://localhost/?key=secret"])
def test_an_address_that_cannot_be_stored_is_refused(url):
    with pytest.raises(InputError) as caught:
        checked_url(url)
    assert "secret" not in str(caught.value)
