"""Decides which of the user's settings a model is sent."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from .profiles import EFFORTS, Profile


def nearest_effort(effort: str, profile: Profile) -> str:
    """The closest level that the model has, and of two the higher. A word that we do not know is sent as it is."""
    if effort not in EFFORTS or not profile.efforts:
        return effort
    return min(reversed(profile.efforts), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))


def accepted(
    wanted: Mapping[str, Any], profile: Profile, in_api: Collection[str], *, reasoning: bool
) -> dict[str, Any]:
    """Those of `wanted` that the API has a field for, and that the model will not refuse."""
    refused = profile.refused | profile.refused_while_reasoning if reasoning else profile.refused
    kept = {name: value for name, value in wanted.items() if name in in_api and name not in refused}
    if "temperature" in kept and not profile.top_p_with_temperature:
        kept.pop("top_p", None)
    return kept
