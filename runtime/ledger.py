"""The part of a checkpoint that code writes."""

from __future__ import annotations

from msgspec import Struct


class Ledger(Struct, frozen=True, omit_defaults=True):
    asks: tuple[str, ...] = ()
