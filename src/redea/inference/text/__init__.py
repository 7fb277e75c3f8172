"""Tool calls as XML or JSON in the text of a reply, for models that have no native ones.

`encoder` describes the tools in the prompt, `grammar` constrains the reply where the server allows
that, `guide` narrows that grammar for a small model, and `parser` reads the calls out of the reply.

- Either syntax is read, whichever was asked for.
- A slip is repaired only if it has one possible meaning. Any other call runs nothing and gets
  feedback, and so does one that was cut off.
"""
