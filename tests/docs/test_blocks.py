"""Runs the manual's Python blocks. docs/development.md has the rules that a page can rely on."""

import ast
import asyncio
import inspect
import re
import socket
import sys
import types
from urllib.parse import urlsplit

import pytest

from foldline.kernel import Agent, RuntimeKernel
from support.fake_anthropic import FakeAnthropic
from support.fake_responses import FakeResponses
from support.model import SUMMARY, Model
from support.pages import PAGES, name_of, python_blocks

# They take seconds to import, and only the `ci` group installs them.
HEAVY_PACKAGES = {"agents", "langchain", "langchain_core", "langgraph"}


def heavy_packages_of(page):
    code = "".join(block.code for block in python_blocks(page) if not block.not_run)
    imported = re.findall(r"(?m)^\s*(?:from|import) (?:foldline\.integrations\.(?:openai_)?)?(\w+)", code)
    return sorted(HEAVY_PACKAGES.intersection(imported))


def compiled(block, page):
    """Padded, so that a traceback gives the page's own line numbers."""
    source = "\n" * (block.line - 1) + block.code
    return compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


@pytest.fixture
def vendors(monkeypatch):
    """Fakes stand in for OpenAI and Anthropic, and nothing else can be reached."""

    def reply(body):
        return SUMMARY if "## Critical Context" in str((body.get("input") or body["messages"])[-1]) else "OK"

    with FakeResponses(reply) as openai, FakeAnthropic(reply) as anthropic:
        for vendor, fake in ("OPENAI", openai), ("ANTHROPIC", anthropic):
            monkeypatch.setenv(f"{vendor}_BASE_URL", fake.url)
            monkeypatch.setenv(f"{vendor}_API_KEY", "no-real-key")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        fakes = {("127.0.0.1", urlsplit(fake.url).port) for fake in (openai, anthropic)}
        connect, look_up = socket.socket.connect, socket.getaddrinfo

        def connect_to_fakes_alone(self, address):
            if self.family != socket.AF_UNIX and address not in fakes:
                raise PermissionError(f"A page may not connect to {address}.")
            return connect(self, address)

        def look_up_loopback_alone(host, *arguments, **options):
            if host not in ("127.0.0.1", b"127.0.0.1"):
                raise PermissionError(f"A page may not look up {host}.")
            return look_up(host, *arguments, **options)

        monkeypatch.setattr(socket.socket, "connect", connect_to_fakes_alone)
        monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback_alone)
        yield


@pytest.fixture
def run_page(vendors, tmp_path, monkeypatch, capsys):
    def run(page):
        monkeypatch.chdir(tmp_path)
        module = types.ModuleType("page")  # Dataclasses and annotations look their module up by its name.
        monkeypatch.setitem(sys.modules, "page", module)
        module.provider = Model()
        module.agent = Agent(module.provider)
        module.kernel = kernel = RuntimeKernel(module.agent, store=":memory:")
        # The loop runs only while a block awaits, so that another block can be a program with a loop of its own.
        with asyncio.Runner() as loop:
            loop.run(kernel.open())
            try:
                loop.run(kernel.process_turn("s1", "Hello"))
                for block in (block for block in python_blocks(page) if not block.not_run):
                    if inspect.iscoroutine(result := eval(compiled(block, page), vars(module))):
                        loop.run(result)
                    printed = capsys.readouterr().out
                    assert block.output in (None, printed), f"{page.name}:{block.line} printed:\n{printed}"
            finally:
                loop.run(kernel.aclose())

    return run


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if heavy_packages_of(page) else [])
        for page in PAGES
        if python_blocks(page)
    ],
)
def test_a_page_runs_and_prints_what_it_shows(page, run_page):
    for package in heavy_packages_of(page):
        pytest.importorskip(package)
    run_page(page)


def pytest_generate_tests(metafunc):
    if "unrun" in metafunc.fixturenames:
        found = [(block, page) for page in PAGES for block in python_blocks(page) if block.not_run]
        metafunc.parametrize("unrun", found, ids=[f"{name_of(page)}:{block.line}" for block, page in found])


def test_a_block_that_is_not_run_compiles_and_is_reported(unrun):
    compiled(*unrun)
    pytest.skip(unrun[0].not_run)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nawait kernel.read_turn('s1', 'none')\n```", LookupError),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", AssertionError),
        ("```python\nRuntimeKernel\n```", NameError),
    ],
)
def test_a_wrong_page_fails(text, error, run_page, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(error):
        run_page(page)


def test_a_page_reaches_no_server_but_the_fakes(vendors):
    with socket.create_server(("127.0.0.1", 0)) as other, socket.socket() as client, pytest.raises(PermissionError):
        client.connect(other.getsockname())
