import pytest

from foldline.runtime.compaction.remedies import Refusal, remedies_for


@pytest.mark.parametrize(
    ("kind", "facts", "tried", "remedies"),
    [
        ("context", {}, [], ["fold"]),
        ("context", {"output_cap": 4096}, ["fold"], ["fold"]),
        ("context", {"folded_since": True}, [], ["ask_again", "fold"]),
        ("context", {"taught_a_limit": True}, [], ["fold", "use_new_limit"]),
        ("context", {"taught_a_limit": True}, ["use_new_limit"], ["fold"]),
        ("input_plus_output", {"output_cap": 4096}, ["halve_output_cap"], ["fold", "halve_output_cap"]),
        ("input_plus_output", {"output_cap": 64}, [], ["fold"]),
        ("max_tokens", {}, [], []),
        ("max_tokens", {"taught_a_limit": True}, ["use_new_limit"], ["use_new_limit"]),
        ("tools_unsupported", {"taught_a_limit": True}, [], ["use_new_limit"]),
        ("thinking", {}, [], ["drop_thinking"]),
        ("thinking", {"has_native_state": True}, ["drop_thinking"], ["fold_native_state"]),
        ("bad_request", {}, [], []),
        ("bad_request", {"near_the_limit": True}, [], ["fold_on_suspicion"]),
        ("bad_request", {"near_the_limit": True}, ["fold_on_suspicion"], []),
        ("bad_request", {"new_media": (9,), "all_media": (9,)}, [], ["withhold_new_media"]),
        ("bad_request", {"new_media": (9,), "all_media": (3, 9)}, [], ["withhold_new_media", "withhold_all_media"]),
        ("bad_request", {"unanswered": (4,), "has_thinking": True}, [], ["withhold_unanswered", "drop_thinking"]),
        *((kind, {"folded_since": True}, [], []) for kind in ("auth", "billing", "capacity", "rate_limit")),
    ],
)
def test_each_refusal_has_its_remedies(kind, facts, tried, remedies):
    assert remedies_for(Refusal(kind=kind, **facts), tried) == remedies
