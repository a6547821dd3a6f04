"""Texts, records and chats become the right rows, in bounded memory."""

import csv
import gzip
import json
import random
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("transformers")

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from ring_attention.text import Corpus, EndToEndCorpus, files, tokenizing

SOURCE = Path(__file__).read_text(encoding="utf-8")
# Text that JSON loaders and `splitlines` are apt to take for something else.
TEXTS = ["2024-01-01", '{"a": 1}', "42", "café\n\u2028🙂"]
TURNS = "{% for m in messages %}<{{ m.role[0] }}>BODY${% endfor %}"
PROMPT = "{% if add_generation_prompt %}<a>{% endif %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}") + PROMPT


def _wrap(backend, **options):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


@pytest.fixture
def tokenizer():
    """A token for each byte. `$` ends a document."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _wrap(backend, eos_token="$", chat_template=PLAIN)


def _rows(tokenizer, path, seq_len, key="input_ids", note=pytest.fail, kind=Corpus, **options):
    """Each row as text, with `_` for a missing label."""
    blank = tokenizer.convert_tokens_to_ids("_")
    rows = kind(tokenizer, [path], seq_len, note=note, **options)
    return [tokenizer.decode(row[key].where(row[key] >= 0, blank)) for row in rows]


def _lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _chats(folder, *chats):
    roles = "user", "assistant"
    messages = ([{"role": roles[i % 2], "content": x} for i, x in enumerate(c)] for c in chats)
    (folder / "chats.jsonl").write_text(_lines({"messages": chat} for chat in messages))
    return folder


def test_positions_and_labels_restart_in_each_row_and_document(tokenizer, tmp_path):
    for name, text in enumerate(["abcde", " \n", "fg"]):
        (tmp_path / str(name)).write_text(text)
    assert _rows(tokenizer, tmp_path, 11) == ["abcde$fg$$$"]
    assert _rows(tokenizer, tmp_path, 11, "labels") == ["_bcde$_g$__"]
    (row,) = Corpus(tokenizer, [tmp_path], 11)
    assert row["position_ids"].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.jsonl", lambda records: _lines(records).encode()),
        ("a.NDJSON", lambda records: _lines(records).replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.jsonl", lambda records: _lines(records).rstrip().encode("utf-8-sig")),
        ("a.json.gz", lambda records: gzip.compress(_lines(records).encode())),
        ("a.json", lambda records: json.dumps(records, indent=2).encode()),
    ],
)
def test_json_gives_its_text_exactly(tokenizer, tmp_path, monkeypatch, name, encode):
    records = [{"text": text, f"field {i}": i} for i, text in enumerate(TEXTS)]
    (tmp_path / name).write_bytes(encode(records))
    expected = "$".join(TEXTS) + "$"
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert _rows(tokenizer, tmp_path, len(expected.encode())) == [expected]


def test_parquet_gives_the_rows_of_json(tokenizer, tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    import pyarrow.parquet

    tokenizer.chat_template = TURNS.replace("BODY", "{{ m | tojson }}") + PROMPT
    chat = [{"role": "user", "content": "q", "name": "n"}, {"role": "assistant", "content": "a"}]
    records = [{"text": text, "messages": None, "id": 1} for text in TEXTS] + [{"messages": chat}]
    path = tmp_path / "part [1]::*.parquet"
    with path.open("wb") as file:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, row_group_size=2)
    (tmp_path / "a.jsonl").write_text(_lines(records), encoding="utf-8")
    assert _rows(tokenizer, path, 200) == _rows(tokenizer, tmp_path / "a.jsonl", 200)

    with pytest.raises(ValueError, match=r"no 'body', only \['text', 'messages', 'id'\]"):
        _rows(tokenizer, path, 100, column="body")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cannot be read as Parquet"):
        _rows(tokenizer, tmp_path, 100)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ValueError, match="pip install"):
        _rows(tokenizer, tmp_path, 100)


def test_messages_that_datasets_stored_as_json_are_chats(tokenizer, tmp_path):
    datasets = pytest.importorskip("datasets")
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([{"messages": chat}], features).to_parquet(tmp_path / "a.parquet")
    assert _rows(tokenizer, tmp_path, 10) == ["<u>q$<a>a$"]


def test_a_readme_beside_records_is_pointed_out(tokenizer, tmp_path):
    (tmp_path / "README.md").write_text("ab")
    (tmp_path / "a.jsonl").write_text(_lines([{"text": "cd"}]))
    notes = []
    assert _rows(tokenizer, tmp_path, 6, note=notes.append) == ["ab$cd$"]
    assert ["README.md" in note for note in notes] == [True]


def test_a_column_is_not_ignored_where_there_are_no_records(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text("id,body\n1,ab\n")
    notes = []
    with pytest.raises(ValueError, match="none has the field 'body'"):
        _rows(tokenizer, tmp_path, 40, column="body", raw=True, note=notes.append)
    assert "a.csv' is a table" in notes[0]


def test_json_that_python_cannot_hold_is_placed(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": ' + "[" * 10**5)
    with pytest.raises(ValueError, match=r"Line 2 of .* too deeply nested"):
        _rows(tokenizer, tmp_path, 9)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
UNLEARNT = [
    ("b.txt", "caf\u00e9".encode("cp1252"), "not UTF-8", ""),
    ("b.txt", LFS_POINTER, "Git LFS pointer", ""),
    ("b.parquet", LFS_POINTER, "Git LFS pointer", ""),
    ("b.json", b'[{"text": "cd"}, {"text": "e', "not JSON", ""),
    ("b.json", b'[{"text": "cd"}, {"version": 1}]', "Record 2 .* no 'messages'", "cd$"),
    ("b.jsonl", b'{"text": "cd\n{"text": "ef"}', "Line 1 .* not JSON", "ef$"),
    ("b.jsonl", b'{"text": " "}\n{"text": null}\n{"text": "ef"}', "Line 1 .* no text", "ef$"),
    ("b.jsonl", b'{"messages": [{"role": "user", "content": "q"}]}', "no answer", ""),
    ("b.jsonl.gz", gzip.compress(b'{"text": "cd"}\n')[:-6], "cut short", ""),
    ("b.csv", b"text\nc,d\nef\n", "Line 2 .* 2 cells", "ef$"),
]


@pytest.mark.parametrize(("name", "data", "cause", "kept"), UNLEARNT, ids=range(len(UNLEARNT)))
def test_nothing_is_skipped_without_the_option(tokenizer, tmp_path, name, data, cause, kept):
    (tmp_path / "a.txt").write_text("ab")
    (tmp_path / name).write_bytes(data)
    (tmp_path / "c.txt").write_text("gh")
    with pytest.raises(ValueError, match=f"{cause}.*pass --skip-bad"):
        _rows(tokenizer, tmp_path, 9)
    notes, expected = [], f"ab${kept}gh$"
    assert _rows(tokenizer, tmp_path, len(expected), skip_bad=True, note=notes.append) == [expected]
    assert re.match(f"Skipped .*{cause}", notes[0])


def test_a_long_document_is_no_bad_record(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text(_lines([{"text": "a"}, {"text": "bcd"}]))
    with pytest.raises(ValueError, match=r"Line 2 .* 4 tokens, and a row takes 3.*--too-long"):
        _rows(tokenizer, tmp_path, 3, skip_bad=True)


def test_packing_1_runs_on_skips_and_drops_as_its_release_did(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text(_lines({"body": text} for text in ("ab", None, " ", "c")))
    (tmp_path / "b.json").write_text(_lines([{"body": "lost"}, {"version": 1}]))
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(b"defg"))
    notes, old = [], {"kind": EndToEndCorpus}
    found = _rows(tokenizer, tmp_path, 4, column="body", note=notes.append, **old)
    assert found == ["ab$c", "$def"]
    assert "Skipped 2 of the records" in notes[0]
    assert "b.json" in notes[1]
    assert _rows(tokenizer, tmp_path, 8, raw=True, note=print, **old)[0] == '{"body":'
    (tmp_path / "pointer").write_bytes(LFS_POINTER)
    assert _rows(tokenizer, tmp_path / "pointer", 7, **old)[0] == "version"


def test_packing_1_knows_only_the_formats_of_its_release(tokenizer, tmp_path):
    """The rows and their hash are those that 0.1.0 makes of these files."""
    question = {"role": "user", "content": [{"type": "text", "text": "q"}]}
    chat = [question, {"role": "assistant", "content": "a", "weight": 0}]
    (tmp_path / "a.csv").write_text("text\nb")
    (tmp_path / "b.json").write_text(json.dumps([{"instruction": "lost", "output": "lost"}]))
    (tmp_path / "c.jsonl").write_text(_lines([{"messages": "[]"}, {"messages": chat}]))
    paths = tmp_path, tmp_path / "a.csv"
    rows = EndToEndCorpus(tokenizer, paths, 7, note=print)
    assert tokenizer.decode(rows[0]["input_ids"]) == "text\nb$"
    assert EndToEndCorpus(tokenizer, paths * 2, 50, note=print).digest == "e5f2981a8c5f"


def test_a_file_that_is_reached_twice_is_learnt_once(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    (tmp_path / "link.txt").symlink_to(tmp_path / "a.txt")
    (tmp_path / "copy.txt").write_text("abc")
    notes = []
    rows = Corpus(tokenizer, [tmp_path, tmp_path / "a.txt", tmp_path], 9, note=notes.append)
    assert rows.counts.documents == 2
    assert "link.txt' has been read already" in notes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not JSON, at column 10"),
        ('{"messages": [{"role": "user", "content": null}]}', "'content': None"),
        ('"words"', "no object"),
        ('{"body": "a"}', r"only \['body'\].*--column"),
        ('{"text": 5}', "Pass a string"),
        ('{"text": "\\ud83d"}', "half of a surrogate pair"),
        ('{"messages": [{"speaker": "human", "value": "a"}]}', '"role": "user"'),
    ],
)
def test_a_bad_record_is_placed_even_in_a_folder(tokenizer, tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "good"}}\n\n{line}\n')
    with pytest.raises(ValueError, match=rf"^Line 3 of .*a\.jsonl.*{cause}"):
        _rows(tokenizer, tmp_path, 9)


def test_only_answers_are_labelled_and_a_chat_stays_in_one_row(tokenizer, tmp_path):
    _chats(tmp_path, ["q", "aa", "r", "b"], ["s", "c", "unanswered"], ["t", "d"])
    assert _rows(tokenizer, tmp_path, 24) == [
        "<u>q$<a>aa$<u>r$<a>b$$$$",
        "<u>s$<a>c$<u>t$<a>d$$$$$",
    ]
    assert _rows(tokenizer, tmp_path, 24, "labels") == [
        "________aa$________b$___",
        "________c$________d$____",
    ]


def test_a_template_that_rewrites_earlier_answers_gives_a_document_for_each(tokenizer, tmp_path):
    body = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    tokenizer.chat_template = TURNS.replace("BODY", body) + PROMPT
    _chats(tmp_path, ["q", "why|a", "r", "how|b"])
    assert _rows(tokenizer, tmp_path, 38) == ["<u>q$<a>why|a$<u>q$<a>a$<u>r$<a>how|b$"]
    assert _rows(tokenizer, tmp_path, 38, "labels") == [f"{'_' * 8}why|a${'_' * 18}how|b$"]


def test_a_prompt_may_end_otherwise_than_the_answer_begins(tokenizer, tmp_path):
    tokenizer.chat_template = PLAIN.replace("%}<a>", "%}<a>think:")
    assert _rows(tokenizer, _chats(tmp_path, ["q", "a"]), 10, "labels") == ["________a$"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat_template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages | length }}" + PLAIN, "changes the prompt"),
    ],
)
def test_a_template_that_cannot_serve_is_named(tokenizer, tmp_path, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        _rows(tokenizer, _chats(tmp_path, ["q", "a"]), 20)


@pytest.mark.parametrize("role", ["Assistant", " assistant"])
def test_a_misspelt_role_is_refused(tokenizer, tmp_path, role):
    messages = [{"role": x, "content": "a"} for x in ("user", role, "user", "assistant")]
    (tmp_path / "a.jsonl").write_text(_lines([{"messages": messages}]))
    with pytest.raises(ValueError, match=r"Line 1 .* Write 'assistant'"):
        _rows(tokenizer, tmp_path, 32)


@pytest.mark.parametrize(
    ("too_long", "labels", "note"),
    [
        ("split", ["________a", "_bcdefghi", "_$_x$____"], "Split 1 "),
        ("cut", ["________a", "_x$______"], "leaves 9 tokens out"),
        ("skip", ["_x$______"], "leaves 18 tokens out"),
    ],
)
def test_a_long_document_takes_an_option(tokenizer, tmp_path, too_long, labels, note):
    _chats(tmp_path, ["q", "abcdefghi"])
    (tmp_path / "text.jsonl").write_text(_lines([{"text": "wx"}]))
    with pytest.raises(ValueError, match=r"Line 1 .* 18 tokens, and a row takes 9"):
        _rows(tokenizer, tmp_path, 9)
    notes = []
    found = _rows(tokenizer, tmp_path, 9, "labels", too_long=too_long, note=notes.append)
    assert sorted(found) == sorted(labels)
    assert [note in x for x in notes] == [True]


def test_a_chat_that_is_cut_before_its_answer_is_no_row(tokenizer, tmp_path):
    with pytest.raises(ValueError, match="No row holds a token to learn"):
        _rows(tokenizer, _chats(tmp_path, ["q", "abc"]), 8, too_long="cut", note=print)


@pytest.mark.parametrize(
    "splitter",
    [
        pre_tokenizers.ByteLevel(),
        pre_tokenizers.Metaspace(split=False),
        pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated"),
    ],
)
def test_pieces_give_the_tokens_of_the_whole_text(monkeypatch, splitter):
    draw = random.Random(0)
    text = SOURCE + "".join(draw.choices("0123456789", k=3000)) + " " * 3000 + "ab" * 999 + SOURCE
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    learning = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<s>", "</s>"], max_token_length=8
    )
    backend.train_from_iterator([text], learning)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer = mock.Mock(wraps=_wrap(backend))
    monkeypatch.setattr(tokenizing, "PIECE", 700)
    monkeypatch.setattr(tokenizing, "OVERLAP", 200)

    parts = tokenizing.tokenize_text(tokenizer, [text[:5], text[5:1500], "", text[1500:]])
    assert [token for part in parts for token in part] == backend.encode(text).ids
    assert max(len(call.args[0]) for call in tokenizer.call_args_list) < len(text) / 3


def test_a_text_that_never_falls_into_step_takes_linear_work(monkeypatch):
    monkeypatch.setattr(tokenizing, "PIECE", 100)
    tokenizer = mock.Mock(side_effect=lambda text, verbose: mock.Mock(input_ids=[len(text)]))
    monkeypatch.setattr(tokenizing, "OVERLAP", 10)
    assert list(tokenizing.tokenize_text(tokenizer, [" " * 10**5])) == [[10**5]]
    assert sum(len(call.args[0]) for call in tokenizer.call_args_list) < 5 * 10**5


def _turns(*contents, **last):
    turns = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(contents)]
    return [*turns[:-1], {**turns[-1], **last}]


def _sharegpt(**turns):
    return [{"from": speaker, "value": value} for speaker, value in turns.items()]


def _assert_row(tokenizer, path, text, labels, **options):
    assert _rows(tokenizer, path, len(text), **options) == [text]
    assert _rows(tokenizer, path, len(text), "labels", **options) == [labels]


EXCHANGE = "<u>q$<a>a$", "________a$"
WITH_SYSTEM = "<s>s$<u>q$<a>a$", "_____________a$"
LAST_ANSWER = "<u>q$<a>a$<u>r$<a>b$", "__________________b$"
RECORDS = [
    ({"messages": json.dumps(_turns("q", "a"))}, EXCHANGE),
    ({"messages": _turns([{"type": "text", "text": "q"}], "a", weight=1)}, EXCHANGE),
    ({"messages": _turns("q", "a", weight=0) + _turns("r", "b")}, LAST_ANSWER),
    ({"messages": _turns("q", "a", "r", "b", weight=0)}, EXCHANGE),
    ({"conversations": _sharegpt(human="q", gpt="a")}, EXCHANGE),
    ({"conversations": _sharegpt(system="s", human="q", gpt="a")}, WITH_SYSTEM),
    ({"conversations": _turns("q", "a"), "system": "s"}, WITH_SYSTEM),
    ({"instruction": "q", "input": "", "output": "a", "system": "s"}, WITH_SYSTEM),
    ({"instruction": "q", "input": "i", "output": "a"}, ("<u>q\n\ni$<a>a$", "_" * 11 + "a$")),
    (
        {"instruction": "r", "output": "b", "history": [["q", "a"]]},
        (LAST_ANSWER[0], "________a$________b$"),
    ),
    ({"instruction": "q", "output": "a", "text": "whole"}, ("whole$", "_hole$")),
    ({"prompt": "1+1=", "completion": "2"}, ("1+1=2$", "____2$")),
    ({"prompt": _turns("q", "a", "r"), "completion": _turns("r", "b")[1:]}, LAST_ANSWER),
]


@pytest.mark.parametrize("container", ["jsonl", "csv", "tsv", "parquet", "save_to_disk"])
@pytest.mark.parametrize(("record", "expected"), RECORDS)
def test_each_format_is_read_from_each_file(tokenizer, tmp_path, record, expected, container):
    path = tmp_path / f"a.{container}"
    if container == "jsonl":
        path.write_text(_lines([record]))
    elif container in ("csv", "tsv"):
        cells = [x if isinstance(x, str) else json.dumps(x) for x in record.values()]
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, "excel" if container == "csv" else "excel-tab").writerows(
                [list(record), cells]
            )
    else:
        data = pytest.importorskip("datasets").Dataset.from_list(
            [record], on_mixed_types="use_json"
        )
        (data.to_parquet if container == "parquet" else data.save_to_disk)(path)
    _assert_row(tokenizer, tmp_path, *expected)


def test_a_named_column_may_hold_the_json_of_a_chat(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text(_lines({"x": json.dumps(x)} for x in ([1], _turns("q", "a"))))
    _assert_row(tokenizer, tmp_path, "[1]$" + EXCHANGE[0], "_1]$" + EXCHANGE[1], column="x")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": str(_turns("q", "a"))}, "not JSON.*json.dumps"),
        ({"messages": _turns("q", "a", weight=0.5)}, "weight 0.5"),
        ({"conversations": _sharegpt(human="q", bot="a")}, "from 'bot'"),
        ({"instruction": "q", "output": 4}, "output is 4"),
        ({"prompt": "q", "completion": _turns("q", "a")}, "Make both alike"),
    ],
)
def test_a_record_that_would_be_garbled_is_refused(tokenizer, tmp_path, record, cause):
    (tmp_path / "a.jsonl").write_text(_lines([record]))
    with pytest.raises(ValueError, match=f"Line 1 .*{cause}"):
        _rows(tokenizer, tmp_path, 4)


def test_a_template_with_no_stop_token_is_refused_or_pointed_out(tokenizer, tmp_path):
    _chats(tmp_path, ["q", "a"])
    tokenizer.chat_template = PLAIN.replace("$", " ")
    with pytest.raises(ValueError, match="no stop token"):
        _rows(tokenizer, tmp_path, 10)
    tokenizer.chat_template, notes = PLAIN.replace("$", "#"), []
    assert _rows(tokenizer, tmp_path, 10, "labels", note=notes.append) == ["________a#"]
    assert ["'#', which holds no special token" in note for note in notes] == [True]


def test_a_template_may_require_a_system_message(tokenizer, tmp_path):
    check = "{{ raise_exception('No system') if messages[0].role != 'system' else '' }}"
    tokenizer.chat_template = check + PLAIN
    (tmp_path / "a.jsonl").write_text(_lines([{"instruction": "q", "output": "a", "system": "s"}]))
    _assert_row(tokenizer, tmp_path, *WITH_SYSTEM)


@pytest.mark.parametrize("result", [{"a": None}, [], [1, "b"]])
def test_a_result_of_a_tool_is_written_as_json(tokenizer, tmp_path, result):
    messages = [{"role": "tool", "content": result}, {"role": "assistant", "content": "a"}]
    (tmp_path / "a.jsonl").write_text(_lines([{"messages": messages}]))
    expected = f"<t>{json.dumps(result)}$<a>a$"
    assert _rows(tokenizer, tmp_path, len(expected)) == [expected]


def test_the_output_of_jq_is_read(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 4)
    text = "".join(json.dumps({"text": x}, indent=2) + "\n" for x in ("ab", "cd"))
    (tmp_path / "a.jsonl").write_text(text)
    assert _rows(tokenizer, tmp_path, 6) == ["ab$cd$"]
    (tmp_path / "a.jsonl").write_text(text + '{\n  "text": }')
    with pytest.raises(ValueError, match=r"Line 8 .* not JSON"):
        _rows(tokenizer, tmp_path, 6)


def test_cells_stay_text_at_any_length(tokenizer, tmp_path):
    cells = ["007", "NA", 'a,"b"\n\nc', "x" * (2**17 + 1)]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", " Text"], [], *enumerate(cells), ["", ""]])
    expected = "$".join(cells) + "$"
    assert _rows(tokenizer, tmp_path, len(expected)) == [expected]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("text\na\nb, c\n", "Line 3 .* 2 cells"),
        ('text\na\n"b\nc\n', "Line 3 .* no row"),
        ("id;text\n1;a\n", r"only \['id;text'\].*part the cells with ','"),
        ("text,text\na,b\n", "two columns 'text'"),
    ],
)
def test_a_bad_table_is_placed(tokenizer, tmp_path, table, cause):
    (tmp_path / "a.csv").write_text(table)
    with pytest.raises(ValueError, match=cause):
        _rows(tokenizer, tmp_path, 2)


def test_a_saved_data_set_gives_its_own_rows_and_no_others(tokenizer, tmp_path):
    datasets = pytest.importorskip("datasets")
    split = datasets.Dataset.from_dict({"text": ["ab", "cd"]})
    datasets.DatasetDict(train=split, test=split).save_to_disk(
        tmp_path, num_shards={"train": 2, "test": 1}
    )
    with pytest.raises(ValueError, match=r"splits \['train', 'test'\]"):
        _rows(tokenizer, tmp_path, 3)
    train = tmp_path / "train"
    datasets.load_from_disk(train).map(lambda row: {"text": "cached"})
    assert list(train.glob("cache-*.arrow"))
    assert _rows(tokenizer, train, 6) == ["ab$cd$"]
    min(train.glob("data-*")).unlink()
    with pytest.raises(ValueError, match="is missing"):
        _rows(tokenizer, train, 3)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A data set laid out as on the Hub, which `load_dataset` reads from a folder of its name."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files = {
        "chats": {"train": {"conversations": _sharegpt(human="q", gpt="a"), "id": 1}},
        "texts": {"train": {"text": "ab"}, "test": {"text": "cd"}},
    }
    folder, subsets = tmp_path / "owner/name", []
    folder.mkdir(parents=True)
    for subset, splits in files.items():
        paths = [{"split": split, "path": f"{subset}-{split}.jsonl"} for split in splits]
        subsets.append({"config_name": subset, "data_files": paths, "default": subset == "texts"})
        for split, record in splits.items():
            (folder / f"{subset}-{split}.jsonl").write_text(_lines([record]))
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")


@pytest.mark.usefixtures("hub")
def test_a_data_set_is_read_by_its_name(tokenizer):
    _assert_row(tokenizer, "hf:owner/name:chats:train", *EXCHANGE)
    _assert_row(tokenizer, "hf:owner/name:chats:", *EXCHANGE)
    assert _rows(tokenizer, "hf:owner/name:test", 3) == ["cd$"]
    for name, cause in (
        ("hf:owner/name", r"splits \['train', 'test'\].*'hf:owner/name:train'"),
        ("hf:owner/name:valid", "cannot be loaded.*valid"),
        ("hf:owner/name:poems:train", "cannot be loaded.*poems"),
        ("hf:a:b:c:d", "Write hf:NAME"),
    ):
        with pytest.raises(ValueError, match=cause):
            _rows(tokenizer, name, 3)
