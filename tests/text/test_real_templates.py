"""Chats come out whole under the real chat templates that TRL ships."""

import importlib.util
import json
import re
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("transformers")

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers

from ring_attention.text import chats
from ring_attention.text.formats import FORMATS, read_document
from ring_attention.text.templates import ChatTemplate

TRL = importlib.util.find_spec("trl")
pytestmark = pytest.mark.skipif(TRL is None, reason="TRL is not installed")
# Each template's token that stops an answer, and the one that stops a tool call, if it writes any.
STOPS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", None),
    "deepseekv3": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    "gemma": ("<end_of_turn>", None),
    "gemma3": ("<end_of_turn>", None),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "idefics3": ("<end_of_utterance>", None),
    "llama3": ("<|eot_id|>", None),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "phi3": ("</s>", None),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
}


def _template(name):
    """A token for each byte, and for each marker in the template."""
    source = (Path(TRL.origin).parent / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[^<>\s'\"]+>", source))))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    return ChatTemplate(tokenizer, pytest.fail)


def _tokens(template, messages):
    return list(chats.tokenize_chat(template, read_document({"messages": messages}, FORMATS)))


def _learnt(template, messages):
    pairs = (pair for chat in _tokens(template, messages) for pair in zip(*chat, strict=True))
    return template.tokenizer.decode([token for token, labelled in pairs if labelled])


def _chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]


def _calling(arguments):
    call = {"type": "function", "id": "1", "function": {"name": "add", "arguments": arguments}}
    return [*_chat("Sum"), {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize("name", STOPS)
def test_each_answer_is_learnt_with_its_stop_token(name):
    learnt = _learnt(_template(name), _chat("Ask1", "Reply1", "Ask2", "Reply2"))
    stop = re.escape(STOPS[name][0])
    assert re.fullmatch(rf".*Reply1.*{stop}.*Reply2.*{stop}\s*", learnt, re.DOTALL)
    assert "Ask" not in learnt


@pytest.mark.parametrize("name", STOPS)
def test_parts_give_the_tokens_of_their_text(name):
    template, texts = _template(name), [["Hel", "lo"], ["Good", "bye"]]
    parts = ([{"type": "text", "text": text} for text in pair] for pair in texts)
    (found,) = _tokens(template, _chat(*parts))
    assert [found] == _tokens(template, _chat("Hello", "Goodbye"))
    assert re.search("Hello.*Goodbye", template.tokenizer.decode(found.ids), re.DOTALL)
    with pytest.raises(ValueError, match="part of the type 'image'"):
        _tokens(template, _chat([{"type": "image", "image": "a.png"}], "A cat"))


@pytest.mark.parametrize("name", STOPS)
def test_a_tool_call_is_learnt_once_encoded_or_is_refused(name):
    template, arguments, stop = _template(name), {"left": "seven"}, STOPS[name][1]
    if stop is None:
        with pytest.raises(ValueError, match="does not write a tool call"):
            _tokens(template, _calling(json.dumps(arguments)))
        return
    learnt = _learnt(template, _calling(json.dumps(arguments)))
    assert learnt == _learnt(template, _calling(arguments))
    assert re.fullmatch(rf".*add.*left.*seven.*{re.escape(stop)}\s*", learnt, re.DOTALL)
    assert not re.search(r"\\\"|None|'left'", learnt)


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("qwen2_5", [{"role": "narrator", "content": "a"}, *_chat("b", "c")], "1, .*'narrator'"),
        ("llama3_1", [*_chat("a"), {**_calling({})[1], "content": "b"}], "text of message 2"),
    ],
)
def test_a_message_that_the_template_leaves_out_is_refused(name, messages, cause):
    with pytest.raises(ValueError, match=f"leaves out .*{cause}"):
        _tokens(_template(name), messages)


@pytest.mark.parametrize("name", STOPS)
def test_windows_give_the_tokens_of_the_whole_chat(name, monkeypatch):
    template, messages = _template(name), _chat(*(f"Turn {i}" for i in range(12)))
    expected = _tokens(template, messages)
    monkeypatch.setattr(chats, "WINDOW", 2)
    assert _tokens(template, messages) == expected


@pytest.mark.parametrize("name", ["llama3", "qwen2_5"])
def test_the_work_on_a_chat_is_linear(name):
    template, written = _template(name), []
    for exchanges in (25, 250):
        with mock.patch.object(template, "render", wraps=template.render) as render:
            _tokens(template, _chat(*["Turn"] * 2 * exchanges))
        written.append(sum(len(call.args[0]) for call in render.call_args_list))
    assert written[1] < 11 * written[0]


def test_answers_that_are_only_context_cost_linear_work_where_turns_are_rewritten():
    template, written = _template("qwen3"), []
    for exchanges in (25, 250):
        context = [{**x, "weight": 0} for x in _chat(*["Turn"] * 2 * exchanges)]
        with mock.patch.object(template, "render", wraps=template.render) as render:
            assert "Last" in _learnt(template, context + _chat("Ask", "Last"))
        written.append(sum(len(call.args[0]) for call in render.call_args_list))
    assert written[1] < 11 * written[0]
