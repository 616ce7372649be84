"""Tables that claim to list everything are held to the source."""

import re
from typing import get_args, get_type_hints

from foldline.kernel import ErrorReport
from foldline.runtime import DamagedCheckpoint, Event
from support.pages import ROOT


def quoted_in(page):
    return set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))


def test_the_stored_format_has_every_type_of_event():
    stored = {kind.__struct_config__.tag for kind in get_args(Event) if kind is not DamagedCheckpoint}
    assert stored - quoted_in("stored-format.md") == set()


def test_every_log_record_and_source_of_errors_is_explained():
    source = "".join(path.read_text() for path in (ROOT / "kernel").rglob("*.py"))
    records = set(re.findall(r'tracing\.log\(\s*[\w.]+,\s*"(\w+)"', source))
    sources = set(get_args(get_type_hints(ErrorReport)["source"]))
    assert "turn_ended" in records and "tool" in sources
    assert (records | sources) - quoted_in("observability.md") == set()
