import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from protocol.errors import StartupError
from protocol.model_files import locate
from router.api.model import Model
from router.api.settings import ApiSettings
from router.api.text import encoding, fast
from router.api.text.decoding import Detokenizer, Spellings
from router.api.text.encoding import Encoder
from tests.router.api.scripted import HELLO, model_folder
from tests.support.deployment import SMALL_MODEL

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("<l>", lstrip=True, normalized=False),
    AddedToken("<n>", normalized=True),
    AddedToken("[x]", normalized=False),
    AddedToken("a[x]b", normalized=False),  # holds the one before
    AddedToken("{y}", normalized=False),
    AddedToken("b{", normalized=False),  # runs into the one before
]
TEMPLATE = "".join(token.content for token in ADDED)
texts = st.lists(st.sampled_from([*"ab  \n<>é😀", *(t.content for t in ADDED)])).map("".join)


def sentencepiece(style):
    """A tokenizer like Llama 2's and Mistral's, which treat the start of a text specially."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    if style == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_tokens(ADDED)
    return tokenizer


@pytest.fixture(scope="module", params=["first", "always", "legacy", "byte-level"])
def pair(request, folder):
    if request.param == "byte-level":
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(ADDED)
    else:
        tokenizer = sentencepiece(request.param)
    return tokenizer, Encoder(tokenizer, fast.choose(tokenizer, tokenizer.to_str()), TEMPLATE)


@quick
@given(start=texts, more=texts)
def test_remembered_segments_give_the_ids_of_a_full_tokenisation(pair, start, more):
    tokenizer, encoder = pair
    for text in (start, start + more):
        assert list(encoder.encode_chat(text, 10_000, b"")) == tokenizer.encode(text).ids


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL_MODEL, "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_each_turn_of_a_long_chat_has_the_ids_of_a_full_tokenisation(name):
    settings = ApiSettings(model=name)
    model, rng = Model(settings, locate(settings, weights=False)), random.Random(0)
    messages = []
    for turn in range(61):
        text = model.decode(rng.choices(range(model.vocabulary), k=480))
        text += "".join(rng.choices(" \n\t1é東'😀\u0301\u00a0<|>", k=30))
        messages.append({"role": ("user", "assistant")[turn % 2], "content": text})
        if turn > 56:
            prompt = model.templates["default"].render({"messages": messages})
            ids = list(model.encoder.encode_chat(prompt, 100_000, b""))
            assert ids == model.tokenizer.encode(prompt, add_special_tokens=False).ids
    assert len(ids) > 30_000


def watched_encoder():
    seen = []
    return Encoder(sentencepiece("first"), lambda text, _: seen.append(text) or [1], TEMPLATE), seen


def test_only_new_segments_are_tokenised_and_salts_share_none():
    encoder, seen = watched_encoder()
    for text, salt in (("<s>a<s>b", b"1"), ("<s>a<s>b<s>ab", b"1"), ("<s>a", b"2")):
        encoder.encode_chat(text, 100, salt)
    assert seen == ["<s>a", "<s>b", "<s>ab", "<s>a"]


def test_the_least_recently_used_segment_is_forgotten_first(monkeypatch):
    monkeypatch.setattr(encoding, "CACHE_CHARS", 2 * (encoding.ENTRY_CHARS + 1))
    encoder, seen = watched_encoder()
    for text in "abacab":
        encoder.encode_chat(text, 100, b"")
    assert seen == list("abcb")


@quick
@given(text=st.text("ab é😀\n\ufffd", min_size=1))
def test_sentencepiece_tokens_keep_their_spaces_and_join_their_bytes(text):
    tokenizer = sentencepiece("legacy")
    detokenizer = Detokenizer(Spellings.of(tokenizer, tokenizer.get_vocab_size()))
    assert "".join(map(detokenizer.add, tokenizer.encode(text).ids)) == " " + text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["byte order mark", "CRLF", "UTF-16"],
)
def test_a_template_file_reads_the_same_however_it_was_saved(folder, tmp_path, save):
    path = tmp_path / "own.jinja"
    path.write_bytes(save("é{% generation %}{{ messages | tojson }}{% endgeneration %}.\n<&>\n"))
    template = Model(ApiSettings(model="x", chat_template=path), folder).templates["default"]
    assert template.render({"messages": HELLO}) == f"é{json.dumps(HELLO)}.\n<&>"


@pytest.mark.parametrize(("template", "words"), [("fine\n{% if %}", "line 2"), ("\n", "is empty")])
def test_a_broken_template_stops_the_start(tmp_path, template, words):
    with pytest.raises(StartupError, match=words):
        Model(ApiSettings(model="x"), model_folder(tmp_path, template=template))
