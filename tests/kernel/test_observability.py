import logging
import subprocess
import sys

import pytest
import structlog
from genai_prices import Usage as PricedUsage
from genai_prices import calc_price
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from foldline.kernel import NotFound
from foldline.runtime import AssistantMessage, Text, Usage
from support.model import SUMMARY, Model, call, chatter, kernel_for, words

pytestmark = pytest.mark.anyio


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter


async def leak(secret: str):
    raise ValueError(secret)


async def test_spans_nest_under_the_callers_and_hold_no_content(spans):
    async with kernel_for(Model([call("leak", secret="hunter2"), "hunter2"], 4000), leak) as kernel:
        await kernel.import_messages("s", chatter(25))
        with trace.get_tracer("app").start_as_current_span("request"):
            turn = await kernel.process_turn("s", "hunter2")
    finished = {span.context.span_id: span for span in spans.get_finished_spans()}
    assert {(span.name, finished[span.parent.span_id].name) for span in finished.values() if span.parent} == {
        ("invoke_agent agent", "request"),
        ("compact pre_turn", "invoke_agent agent"),
        ("chat scripted", "compact pre_turn"),
        ("chat scripted", "invoke_agent agent"),
        ("execute_tool leak", "invoke_agent agent"),
    }
    named = {span.name: span.attributes for span in finished.values()}
    assert named["invoke_agent agent"]["gen_ai.usage.input_tokens"] == turn.usage.input_tokens
    assert named["execute_tool leak"]["error.type"] == "ValueError"
    assert not any("hunter2" in span.to_json() for span in finished.values())


async def test_events_go_to_structlog_or_logging_once_either_is_configured(caplog):
    async with kernel_for(Model([call("leak", secret="hunter2")] * 2), leak, max_steps=1) as kernel:
        with caplog.at_level(logging.INFO, "foldline"):
            await kernel.process_turn("s", "Go")
        structlog.configure(processors=[capture := structlog.testing.LogCapture()])
        try:
            await kernel.process_turn("s", "Go")
        finally:
            structlog.reset_defaults()
    assert [entry["event"] for entry in capture.entries] == ["tool_failed", "turn_ended"]
    assert "turn_ended" in caplog.text and "hunter2" not in caplog.text + str(capture.entries)


def test_nothing_is_printed_and_nothing_heavy_is_imported_by_default():
    program = """
import sys, anyio
from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import OpenAIChat, ScriptedProvider
from foldline.runtime import ToolCall
assert not {"tiktoken", "structlog", "rich", "mcp", "psycopg", "opentelemetry"} & sys.modules.keys()
async def main():
    async with RuntimeKernel(Agent(ScriptedProvider([ToolCall("1", "missing"), "OK"])), store=":memory:") as kernel:
        await kernel.process_turn("s", "Go")
anyio.run(main)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


async def test_cost_counts_cached_and_summarizer_tokens():
    reply = AssistantMessage((Text("OK"),), Usage(2000, 100, cached_tokens=1500))
    model = Model([reply], name="gpt-4o", summary=AssistantMessage((Text(SUMMARY),), Usage(2100, 50)))
    async with kernel_for(model) as kernel:
        turn = await kernel.process_turn("s", words(2000))
        await kernel.compact_session("s")
        answer = calc_price(PricedUsage(input_tokens=2000, output_tokens=100, cache_read_tokens=1500), "gpt-4o")
        summary = calc_price(PricedUsage(input_tokens=2100, output_tokens=50), "gpt-4o")
        assert await kernel.read_cost("s", turn.turn_id) == answer.total_price > 0
        assert await kernel.read_cost("s") == answer.total_price + summary.total_price


async def test_a_model_with_no_known_price_is_named():
    async with kernel_for(Model(name="homemade")) as kernel:
        await kernel.process_turn("s", "Go")
        with pytest.raises(NotFound, match="homemade"):
            await kernel.read_cost("s")
