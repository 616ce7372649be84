"""Each framework with its adapter and its own OpenAI client, behind one interface, and a strict server for them."""

import json

import pytest

from foldline.providers.scripted import as_message
from foldline.runtime import to_chat

from .fake_chat import FakeChat
from .fake_server import Response

INSTRUCTIONS = "Be brief."
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "DO_NOT_TRACK": "1",
}


class Server(FakeChat):
    """It also answers a request that does not stream."""

    def post(self, path, headers, body):
        if body.get("stream"):
            return super().post(path, headers, body)
        tokens = self.check(body, headers)
        if isinstance(reply := self.script(body), Response):
            return reply
        [message] = to_chat([as_message(reply)])
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}
        envelope = {"id": f"chatcmpl-{next(self.serial)}", "object": "chat.completion", "created": 1, "model": "fake"}
        return Response(200, {**envelope, "choices": [choice], "usage": usage})

    @property
    def last(self):
        return json.dumps(self.requests[-1])


def client_for(server):
    """The SDK's default connections close themselves when they are collected, by when the event loop is gone."""
    from openai import AsyncOpenAI, DefaultAsyncHttpxClient

    return AsyncOpenAI(base_url=server.url, api_key="none", http_client=DefaultAsyncHttpxClient())


class PydanticAI:
    """With `keeps_history`, the framework has its own copy of the conversation too, which is `own()`."""

    needs = "pydantic_ai"

    def __init__(self, kernel, server, tools, *, keeps_history=True, context_window=128_000, **options):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from foldline.integrations.pydantic_ai import FoldlineCapability

        self.model = OpenAIChatModel("fake", provider=OpenAIProvider(openai_client=client_for(server)))
        self.adapter = FoldlineCapability(kernel, context_window=context_window, **options)
        self.agent = Agent(self.model, instructions=INSTRUCTIONS, tools=tools, capabilities=[self.adapter])
        self.keeps_history, self.history = keeps_history, []

    async def run(self, text, *, stream=False):
        options = {"conversation_id": "s", "message_history": self.history if self.keeps_history else None}
        if stream:
            async with self.agent.run_stream(text, **options) as result:
                output = await result.get_output()
        else:
            output = (result := await self.agent.run(text, **options)).output
        self.history = [*self.history, *result.new_messages()]
        return output

    async def take_in(self, pairs):
        from pydantic_ai import ModelRequest, ModelResponse, TextPart, UserPromptPart

        for asked, answered in pairs:
            self.history += [ModelRequest([UserPromptPart(asked)]), ModelResponse([TextPart(answered)])]

    async def own(self):
        """As pydantic-ai's own JSON gives them back, which makes text of a time in `provider_details`."""
        from pydantic_ai import ModelMessagesTypeAdapter

        return ModelMessagesTypeAdapter.validate_json(ModelMessagesTypeAdapter.dump_json(self.history))

    async def stored(self):
        return await self.adapter.messages("s")


class LangChain:
    needs = "langchain_openai"

    def __init__(self, kernel, server, tools, *, keeps_history=True, context_window=128_000, **options):
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI
        from langgraph.checkpoint.memory import InMemorySaver

        from foldline.integrations.langchain import FoldlineMiddleware

        client = client_for(server)
        self.model = ChatOpenAI(
            model="fake",
            api_key="none",
            base_url=server.url,
            stream_usage=True,
            root_async_client=client,
            async_client=client.chat.completions,
        )
        self.adapter = FoldlineMiddleware(kernel, context_window=context_window, **options)
        saver = InMemorySaver() if keeps_history else None
        middleware = [self.adapter]
        self.agent = create_agent(
            self.model, tools, system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=saver
        )
        self.config = {"configurable": {"thread_id": "s"}}

    async def run(self, text, *, stream=False):
        request = {"messages": [{"role": "user", "content": text}]}
        if not stream:
            return (await self.agent.ainvoke(request, self.config))["messages"][-1].text
        chunks = [chunk async for chunk, _ in self.agent.astream(request, self.config, stream_mode="messages")]
        return "".join(chunk.text for chunk in chunks if chunk.type == "AIMessageChunk")

    async def take_in(self, pairs):
        messages = [each for asked, answered in pairs for each in (("user", asked), ("ai", answered))]
        await self.agent.aupdate_state(self.config, {"messages": messages}, as_node="model")

    async def own(self):
        return (await self.agent.aget_state(self.config)).values["messages"]

    async def stored(self):
        return await self.adapter.messages("s")


class OpenAIAgents:
    needs = "agents"

    def __init__(self, kernel, server, tools, *, keeps_history=True, context_window=128_000, **options):
        from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, function_tool

        from foldline.integrations.openai_agents import FoldlineSession

        self.model = OpenAIChatCompletionsModel("fake", client_for(server))
        self.adapter = FoldlineSession(kernel, "s", context_window=context_window, **options)
        tools = [function_tool(each, failure_error_function=None, strict_mode=False) for each in tools]
        settings = ModelSettings(include_usage=True)
        self.agent = Agent("a", instructions=INSTRUCTIONS, model=self.model, tools=tools, model_settings=settings)
        self.items = []

    async def run(self, text, *, stream=False):
        from agents import Runner

        agent, options = self.adapter.wrap(self.agent), {"session": self.adapter, "max_turns": 100}
        if stream:
            result = Runner.run_streamed(agent, text, **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, text, **options)
        self.items += [{"role": "user", "content": text}, *(item.to_input_item() for item in result.new_items)]
        return result.final_output

    async def take_in(self, pairs):
        for asked, answered in pairs:
            self.items += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        await self.adapter.add_items(self.items)

    async def own(self):
        return self.items

    async def stored(self):
        return await self.adapter.get_items()


def installed(framework):
    pytest.importorskip(framework.needs)
    return framework
