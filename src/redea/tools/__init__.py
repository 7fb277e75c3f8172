"""The built-in tools, and the contract that every tool follows.

- A tool is one module, which holds its arguments, its description and its code. `catalog` lists
  them.
- A call is planned first, without side effects, and runs only once the engine has checked the plan
  against the rules and recorded it. See `contract`.
- A tool reaches files and processes only through the sandbox, and redacts what it shows of them.
- A tool writes nothing to the log. It returns facts in its `Outcome`, which the engine records.
- The tools in `session_tools` act on the session itself, so the engine supplies their code.
- Names, descriptions and schemas are part of every request, so keep them short and stable.
"""
