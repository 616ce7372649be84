"""Has a model call tools, and gives back what was logged."""

import json

from foldline.kernel import tool
from foldline.runtime import ToolCall, ToolResult
from support.model import Model, kernel_for, logged


async def results_of(calls, *tools, **options):
    async with kernel_for(Model([calls]), *tools) as kernel:
        assert (await kernel.process_turn("s", "Go", **options)).status == "completed"
        return await logged(kernel, ToolResult)


async def result_of(function, arguments=None, **options):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    [result] = await results_of(ToolCall("c", tool(function).spec.name, text), function, **options)
    return result


def schema_of(function):
    return json.loads(tool(function).spec.schema)
