"""What a session is: its events, the state that they fold into, and what happens next.

A session is an append-only log of `events`. `fold` computes its state from them, and `ledger`
computes what no rewind takes back, such as spending. `decide` maps those to the next effect of a
run, and `schedule` says whether there should be a run at all.

Nothing here does I/O or reads a clock, so a live run, a resumed one and a replay behave alike.
"""
