"""The OpenAI Agents SDK, with its SQLite session. Arguments: URL STORE PROMPT."""

import sys

import agents
from openai import AsyncOpenAI
from shell import bash

_, url, store, prompt = sys.argv
agents.set_tracing_disabled(True)
llm = agents.OpenAIResponsesModel("scripted", AsyncOpenAI(base_url=url + "/v1"))
agent = agents.Agent("peer", model=llm, tools=[agents.function_tool(bash)])
agents.Runner.run_sync(agent, prompt, session=agents.SQLiteSession("only", store), max_turns=10**6)
