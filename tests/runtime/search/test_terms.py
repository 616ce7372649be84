import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldline.runtime.search.entries import entries_of
from foldline.runtime.search.query import Query
from foldline.runtime.search.terms import Vocabulary, keys_of, new_stemmer, parts_of, place_in, simplify
from support.history import says


def keys_in(text):
    (vocabulary := Vocabulary()).add(text)
    return {key for token in vocabulary for key in keys_of(token, new_stemmer())}


def has_exact_terms(text, query):
    query = Query.of(query)
    return set(query.written) <= keys_in(text) and query.may_be_in(Vocabulary().add(text))


@pytest.mark.parametrize(
    ("word", "parts"),
    [
        ("getUserDetails", ["get", "user", "detail"]),
        ("HTTPServer", ["http", "server"]),
        ("__max_retries_2", ["max", "retrie", "2"]),
        ("HAT136", ["hat", "136"]),
    ],
)
def test_an_identifier_is_split_into_its_parts(word, parts):
    assert parts_of(word) == parts


def test_joined_words_are_told_from_the_same_words_apart():
    assert has_exact_terms("open app/src/main.py now", "src/main.py")
    assert not has_exact_terms("src/util.py and main.rs", "src/main.py")
    assert not has_exact_terms("src main py", "src/main.py")


def test_a_word_is_kept_whole_where_a_long_text_is_sliced():
    for shift in [*range(12), *range(1000, 1012)]:
        entries = entries_of([says("ab " * 10_663 + " " * shift + "needle_word" + " ab" * 500)])
        assert any(has_exact_terms(entry.text, "needle_word") for entry in entries)


def test_base64_adds_next_to_nothing_to_the_index():
    assert len(keys_in("".join(f"Zm9v{n}+Ym/" for n in range(5000)))) < 40


def test_a_place_in_the_simplified_text_leads_back_to_the_original():
    text = "Straße cafe\u0301 ﬁn " * 500 + "TARGET"
    assert place_in(text, simplify(text).index("target")) == text.index("TARGET")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.text(max_size=12), min_size=1, max_size=5), st.data())
def test_any_spaced_piece_of_a_text_has_only_terms_that_the_text_has(pieces, data):
    query, text = Query.of(data.draw(st.sampled_from(pieces))), " ".join(pieces)
    assert {*query.written, *query.terms} <= keys_in(text)
    assert not query.written or query.may_be_in(Vocabulary().add(text))
