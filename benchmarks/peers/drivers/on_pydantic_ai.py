"""Pydantic AI, which has no store, so the history is saved at the end. URL STORE PROMPT."""

import sys
from pathlib import Path

import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from shell import bash

url, store, prompt = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
earlier = store.read_bytes() if store.exists() else b"[]"
llm = AnthropicModel("scripted", provider=AnthropicProvider(base_url=url))
run = pydantic_ai.Agent(llm, tools=[bash]).run_sync(
    prompt,
    message_history=pydantic_ai.ModelMessagesTypeAdapter.validate_json(earlier),
    usage_limits=pydantic_ai.UsageLimits(request_limit=None),
)
store.write_bytes(run.all_messages_json())
