import base64
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken.load import load_tiktoken_bpe
from tiktoken_ext import openai_public
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import tensorstore_fmt as tsf
from tensorstore_fmt.convert import (
    ConversionWarning,
    convert,
    read_vocabulary,
    write_tokens,
    write_vocabulary,
)
from tensorstore_fmt.foreign.tiktoken import PATTERNS, PUBLISHED
from tests.vocabulary.peers import AWKWARD, HELD_OUT, SEEN, TEXT, byte_level_bpe

pytestmark = pytest.mark.filterwarnings("error::tensorstore_fmt.convert.ConversionWarning")
SAMPLE = HELD_OUT[:8000] + AWKWARD


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    path = tmp_path_factory.mktemp("bpe") / "tokenizer.json"
    byte_level_bpe().save(str(path))
    return read_vocabulary(path.parent)


@pytest.fixture
def published(monkeypatch):
    """tiktoken's own description of each of its encodings, with nothing downloaded."""
    monkeypatch.setattr(
        openai_public, "load_tiktoken_bpe", lambda url, expected_hash: expected_hash
    )
    names = ("r50k_base", "p50k_base", "cl100k_base", "o200k_base")
    return {name: getattr(openai_public, name)() for name in names}


def write_ranks(vocabulary):
    lines = (f"{base64.b64encode(part).decode()} {id_}\n" for part, id_ in vocabulary.encoding)
    Path("ranks").write_bytes("".join(lines).encode())


def test_an_imported_tokenizer_gives_its_own_ids_also_from_a_checkpoint(imported):
    tsf.save({"extras": {"vocabulary": imported}}, "a.tsf")
    stored = read_vocabulary("a.tsf")
    assert stored.encode(SAMPLE).tolist() == byte_level_bpe().encode(SAMPLE).ids
    assert stored.special_tokens == {"<|end|>": 1024}
    assert 1024 not in stored.encode("<|end|>", special=False)
    assert stored.decode(stored.encode(SAMPLE)) == SAMPLE.encode()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(parts=st.lists(st.binary(max_size=4) | st.text(max_size=6).map(str.encode)))
def test_any_bytes_survive_an_imported_vocabulary(imported, parts):
    assert imported.decode(imported.encode(b"".join(parts))) == b"".join(parts)


def test_a_byte_that_the_library_would_drop_is_an_error():
    byte_level_bpe(400, every_byte=False).save("tokenizer.json")
    vocabulary = read_vocabulary("tokenizer.json")
    assert vocabulary.decode(vocabulary.encode("the end")) == b"the end"
    with pytest.raises(ValueError, match="0x04"):
        vocabulary.encode("the \x04 end")


def test_an_imported_vocabulary_streams_to_the_ids_of_the_whole(imported):
    text = TEXT[:300_000].replace("\n", "\r\n")
    parts = list(imported.encode_stream(text))
    assert max(map(len, parts)) < sum(map(len, parts))
    assert np.concatenate(parts).tolist() == byte_level_bpe().encode(text).ids


@pytest.mark.parametrize("rule", ["longest", "first"])
def test_an_exported_tokenizer_json_keeps_our_rule(rule):
    corpus = SEEN[:20_000] + AWKWARD * 20
    vocabulary = tsf.ByteSegmentEncoding.train(corpus, 700, special_tokens=["<|end|>"], rule=rule)
    write_vocabulary(vocabulary, "tokenizer.json")
    text = SAMPLE + "".join(map(chr, range(300)))
    ids = Tokenizer.from_file("tokenizer.json").encode(text).ids
    assert ids == vocabulary.encode(text).tolist()


def test_a_bpe_exported_for_tiktoken_gives_the_same_ids_there(imported, published, monkeypatch):
    monkeypatch.setattr("tiktoken.load.read_file_cached", lambda path, _: Path(path).read_bytes())
    with pytest.warns(ConversionWarning, match="does not hold the (pattern|special tokens)"):
        write_vocabulary(imported, "a.tiktoken")
    peer = tiktoken.Encoding(
        "exported",
        pat_str=published["r50k_base"]["pat_str"],
        mergeable_ranks=load_tiktoken_bpe("a.tiktoken"),
        special_tokens={"<|end|>": 1024},
    )
    assert peer.encode(SAMPLE, allowed_special="all") == byte_level_bpe().encode(SAMPLE).ids


@pytest.mark.parametrize("name", ["gpt2", "cl100k", "o200k", "cl100k as tiktoken spells it"])
def test_tiktoken_ranks_give_tiktokens_ids_here_and_as_tokenizer_json(imported, published, name):
    pattern = published[name.replace("gpt2", "r50k").split()[0] + "_base"]["pat_str"]
    ranks = dict(imported.encoding) | {b"12": 1024, b"34": 1025, b"1234": 1026, b" \n": 1027}
    ranks = {segment: rank for rank, segment in enumerate(ranks)}
    write_ranks(tsf.ByteSegmentEncoding(ranks.items()))
    peer = tiktoken.Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    convert("ranks", "a.tsf", pattern=pattern if " " in name else name)
    assert tsf.load("a.tsf").encode(SAMPLE).tolist() == peer.encode(SAMPLE)
    convert("a.tsf", "tokenizer.json")
    assert Tokenizer.from_file("tokenizer.json").encode(SAMPLE).ids == peer.encode(SAMPLE)


def test_the_published_encodings_are_known_as_tiktoken_knows_them(published):
    expected = {entry["mergeable_ranks"]: entry["special_tokens"] for entry in published.values()}
    assert {key: special for key, (_, special) in PUBLISHED.items()} == expected


def test_a_pattern_is_needed_unless_the_file_is_a_published_one(imported, monkeypatch):
    write_ranks(imported)
    with pytest.raises(tsf.UnsupportedValue, match="--pattern"):
        read_vocabulary("ranks")
    with pytest.raises(tsf.UnsupportedValue, match="cl10k"):
        read_vocabulary("ranks", pattern="cl10k")
    with pytest.raises(tsf.Error, match="tiktoken cannot use"):
        convert("ranks", "a.tsf", pattern="(")
    digest = hashlib.sha256(Path("ranks").read_bytes()).hexdigest()
    monkeypatch.setitem(PUBLISHED, digest, ("gpt2", {"<|end|>": 1024}))
    assert np.array_equal(read_vocabulary("ranks").encode(SAMPLE), imported.encode(SAMPLE))


@pytest.mark.parametrize("to", ["tiktoken", "lamp"])
def test_a_format_with_another_rule_gets_a_notice(to):
    vocabulary = tsf.ByteSegmentEncoding.train(SEEN[:5000], 300)
    with pytest.warns(ConversionWarning, match="cut differently"):
        write_vocabulary(vocabulary, "a", to=to)
    assert read_vocabulary("a", pattern="gpt2").encoding == vocabulary.encoding


def test_a_tokenizer_that_is_not_byte_level_is_refused():
    Tokenizer(models.WordPiece({"[UNK]": 0})).save("tokenizer.json")
    with pytest.raises(tsf.UnsupportedValue, match="WordPiece"):
        read_vocabulary("tokenizer.json")


def test_a_tokenizer_that_changes_text_says_so():
    tokenizer = Tokenizer.from_str(byte_level_bpe().to_str())
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.enable_truncation(2)
    tokenizer.save("tokenizer.json")
    with pytest.warns(ConversionWarning, match="Lowercase"):
        vocabulary = read_vocabulary("tokenizer.json")
    assert vocabulary.decode(vocabulary.encode("Not Cut Short At All")) == b"not cut short at all"


@pytest.mark.parametrize("rule", ["tiktoken", "tokenizers"])
def test_a_broken_definition_and_a_missing_library_are_our_errors(rule, monkeypatch):
    def make():
        return tsf.ByteSegmentEncoding([(b"a", 0)], rule=rule, definition="(")

    with pytest.raises(tsf.Error, match=f"{rule} cannot use"):
        make().encode("a")
    monkeypatch.setitem(sys.modules, rule, None)
    with pytest.raises(tsf.MissingExtra, match=f"pip install {rule}"):
        make().encode("a")


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return list(map(reversed_keys, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it_reads_the_same(imported, encoding):
    tsf.save([np.arange(3), np.ones(2)], "a.tsf")
    convert("a.tsf", "list", to="lamp")
    with pytest.warns(ConversionWarning):
        convert("a.tsf", "model/", shard_bytes=1)
    write_vocabulary(imported, "tokenizer.json")
    for name in ("list", "model/model.safetensors.index.json", "tokenizer.json"):
        convert(name, "before.tsf", overwrite=True)
        text = json.dumps(reversed_keys(json.loads(Path(name).read_bytes())), indent=2)
        Path(name).write_bytes(f"\n{text}\n".replace("\n", "\r\n").encode(encoding))
        convert(name, "after.tsf", overwrite=True)
        assert Path("after.tsf").read_bytes() == Path("before.tsf").read_bytes()


@pytest.mark.parametrize(("highest", "dtype"), [(65535, np.uint16), (65536, np.uint32)])
def test_token_files_hold_the_ids_in_the_narrowest_type(highest, dtype):
    vocabulary = tsf.ByteSegmentEncoding([(b"a", 1), (b"b", highest)])
    readers = {"t.bin": lambda name: np.fromfile(name, dtype), "t.npy": np.load, "t.tsf": tsf.load}
    for name, read in readers.items():
        assert write_tokens(vocabulary, ["ab", b"a"], name) == 3
        assert read(name).tolist() == [1, highest, 1]
    assert np.load("t.npy").dtype == dtype


def as_imported(tokenizer):
    tokenizer.save("tokenizer.json")
    convert("tokenizer.json", "a.tsf")
    return read_vocabulary("a.tsf")


def of_bytes():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({one: number for number, one in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


@pytest.mark.parametrize(
    "processor",
    [
        processors.RobertaProcessing(("</s>", 257), ("<s>", 256)),
        processors.Sequence(
            [
                processors.ByteLevel(),
                processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)]),
            ]
        ),
    ],
)
def test_an_imported_tokenizer_puts_its_own_tokens_around_a_text(processor):
    (tokenizer := of_bytes()).add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processor
    vocabulary = as_imported(tokenizer)
    for text in ("", "hi there"):
        expected = tokenizer.encode(text).ids
        assert vocabulary.encode(text).tolist() == expected
        assert np.concatenate(list(vocabulary.encode_stream(text))).tolist() == expected
    bare = tokenizer.encode("hi", add_special_tokens=False).ids
    assert vocabulary.encode("hi", template=False).tolist() == bare


def test_an_exported_template_gives_the_same_ids_in_tokenizers():
    table = [(b"a", 0), (b"b", 1)]
    vocabulary = tsf.ByteSegmentEncoding(table, special_tokens={"<s>": 2}, template=([2], []))
    write_vocabulary(vocabulary, "tokenizer.json")
    assert Tokenizer.from_file("tokenizer.json").encode("ab").ids == [2, 0, 1]


@pytest.mark.parametrize("add", ["add_tokens", "add_special_tokens"])
def test_an_added_token_that_is_spelled_like_a_byte_leaves_that_byte(add):
    getattr(tokenizer := of_bytes(), add)(["é", "!"])
    vocabulary, text = as_imported(tokenizer), "间隔!"  # Their first byte is spelled "é".
    assert vocabulary.encode(text).tolist() == tokenizer.encode(text).ids
    assert vocabulary.decode(tokenizer.encode(text).ids) == text.encode()


def test_a_tiktoken_file_may_end_in_an_empty_token():
    ranks = {bytes([n]): n for n in range(256)} | {b"ab": 256, b"": 257}
    lines = (f"{base64.b64encode(token).decode() or '='} {n}\n" for token, n in ranks.items())
    Path("a.tiktoken").write_text("".join(lines))
    oracle = tiktoken.Encoding("a", pat_str=r"\w+|.", mergeable_ranks=ranks, special_tokens={})
    convert("a.tiktoken", "a.tsf", pattern=r"\w+|.")
    vocabulary = read_vocabulary("a.tsf")
    assert vocabulary.encode("a cab").tolist() == oracle.encode("a cab")
    assert (vocabulary.size, vocabulary.decode([257])) == (oracle.n_vocab, b"")
    with pytest.warns(ConversionWarning, match="the pattern"):
        convert("a.tsf", "b.tiktoken")
    assert Path("b.tiktoken").read_bytes() == Path("a.tiktoken").read_bytes()


@pytest.mark.parametrize("end", ["\u3002\n", "\uff0c"])
def test_text_without_spaces_is_streamed(end):
    split = pre_tokenizers.Split(Regex(PATTERNS["o200k"]), "isolated")
    (tokenizer := of_bytes()).pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    text = f"今天的天气很好{end}" * 13_000
    blocks = list(as_imported(tokenizer).encode_stream(text))
    assert len(blocks[-1]) < 1000
    assert np.concatenate(blocks).tolist() == tokenizer.encode(text).ids
