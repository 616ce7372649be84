import io
import json
from types import SimpleNamespace

import pytest

from foldline.cli import main


@pytest.fixture
def foldline(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and insists on its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("FOLDLINE_STORE", "FOLDLINE_MODEL", "FORCE_COLOR", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, code=0, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            returned = exit.code
        out, err = capsys.readouterr()
        assert returned == code, err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in arguments and out else None)

    return run


@pytest.fixture
def imported(foldline, tmp_path):
    """Makes the session `s` from messages."""

    def make(messages):
        (tmp_path / "given.json").write_text(json.dumps(messages))
        return foldline("import", "s", "given.json")

    return make


@pytest.fixture
def orders():
    def round_of(n):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "lookup", "arguments": f'{{"order": {n}}}'}}
        return [
            {"role": "user", "content": f"Where is order-{n}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{n}", "content": f"parcel_{n} " + "is on its way. " * 80},
            {"role": "assistant", "content": "It is on its way."},
        ]

    return [message for n in range(20) for message in round_of(n)]


@pytest.fixture
def damage(tmp_path):
    def change(old, new):
        store = tmp_path / "foldline.db"
        store.write_bytes(store.read_bytes().replace(old, new))

    return change
