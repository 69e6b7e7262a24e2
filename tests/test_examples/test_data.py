"""The files that the examples read: JSON Lines and gzip."""

import gzip
import json
import re

import pytest
from common import corpus

TEXTS = ["crêpes\u2028and 🍓", 'two\n"lines"']
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
GOOD = '{"text": "hi"}\n'


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def written(folder, content, name="data.jsonl"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", ["a.jsonl", "a.NDJSON", "a.json", "a.txt", "a.jsonl.gz", "a.gz"])
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-16", "\r\n\r\n")])
def test_records_give_their_texts(tmp_path, name, encoding, end):
    records = [{"id": 1, "text": TEXTS[0]}, {"text": ""}, {"text": TEXTS[1], "messages": None}]
    content = lines(*records, {"messages": CHAT}).replace("\n", end).encode(encoding)
    path = written(tmp_path, gzip.compress(content) if name.endswith("gz") else content, name)
    wanted = f"{TEXTS[0]}\n\n{TEXTS[1]}\n\nuser: hi\nassistant: ho\n\n"
    assert corpus.read_text(path) == wanted.encode()


def test_parts_of_text_and_tool_calls_are_read(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    path = written(tmp_path, lines({"messages": [{"role": "user", "content": parts}, call]}))
    assert corpus.read_text(path) == b'user: ab\nassistant: [{"name": "f"}]\n\n'


@pytest.mark.parametrize(
    "text",
    [
        b"caf\xe9\n",
        b"{ a brace }\n" * 3,
        b'{"text": "a sample"}\nand then\nprose\n',
        b'{"level": "info"}\n' * 3,
        b"[1, 2]",
        b"[" * 5000,
    ],
    ids=range(6),
)
def test_other_text_stays_as_it_is_gzipped_or_not(tmp_path, text):
    for content, name in ((text, "a.txt"), (text, "a.gz"), (gzip.compress(text), "a")):
        assert corpus.read_text(written(tmp_path, content, name)) == text


@pytest.mark.parametrize("name", ["data.jsonl", "data.json"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "column 10: Unterminated string"),
        (b'"bare"', "expected an object"),
        (b'{"prompt": "a"}', r"expected the key .* got \['prompt'\]"),
        (b'{"text": 3}', "must be a string, got 3"),
        (b'{"text": null}', "must be a string, got null"),
        (b'{"text": "caf\xe9"}', "save it as UTF-8"),
        (b'{"text": "\\ud800"}', "surrogates"),
        (b'{"messages": []}', "one or more"),
        (b'{"messages": [{"from": "human"}]}', 'message 1 needs a "role"'),
        (b'{"messages": [{"role": "user"}]}', "message 1 needs text"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "needs text"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, name, line, message):
    path = written(tmp_path, f"{GOOD}\n".encode() + line + f"\n{GOOD}".encode(), name)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}, line 3.*{message}"):
        corpus.read_text(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(GOOD.encode())[:-12], "damaged gzip"),
        (gzip.compress(GOOD.encode())[:-8] + bytes(8), "damaged gzip"),
        (gzip.compress(b""), "is empty"),
        (json.dumps([{"text": "a"}], indent=1), "one JSON array"),
        ('{"text": ""}', "only empty texts"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        corpus.read_text(written(tmp_path, content, "data"))


def test_tokens_follow_the_chat_template_and_mark_each_document_once(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<s>", "</s>", "<user>", "<assistant>", "user:", "assistant:", "hi", "ho"]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    path = written(tmp_path, lines({"text": "hi"}, {"text": "ho </s>"}, {"messages": CHAT}))

    def read(path):
        return " ".join(words[token] for token in corpus.read_tokens(path, tokenizer))

    assert read(written(tmp_path, "hi ho", "plain")) == "hi ho"
    assert read(path) == "<s> hi </s> <s> ho </s> <s> user: hi assistant: ho </s>"
    tokenizer.chat_template = "<s> {% for m in messages %}<{{m.role}}> {{m.content}} {% endfor %}"
    assert read(path) == "<s> hi </s> <s> ho </s> <s> <user> hi <assistant> ho"
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{m.content}}{% endfor %}"
    misspelt = written(tmp_path, lines({"messages": [{"role": "User", "content": "hi"}]}), "other")
    with pytest.raises(ValueError, match=r"other, line 1: .*leaves out the role 'User'"):
        read(misspelt)
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match=r"data\.jsonl, line 3: .*roles must alternate"):
        read(path)
