"""LangChain's agent, which syncs a checkpoint at each step. Arguments: URL STORE PROMPT."""

import sys

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langgraph.checkpoint.sqlite import SqliteSaver
from shell import bash

_, url, store, prompt = sys.argv
thread = {"configurable": {"thread_id": "only"}, "recursion_limit": 10**6}
with SqliteSaver.from_conn_string(store) as checkpoints:
    llm = ChatAnthropic(model="scripted", base_url=url, max_tokens=4096)
    graph = create_agent(llm, tools=[bash], checkpointer=checkpoints)
    # No input is how LangGraph is told to go on with a run that was cut short.
    given = None if graph.get_state(thread).next else {"messages": [("user", prompt)]}
    graph.invoke(given, thread, durability="sync")
