"""Finds secrets, and replaces them with marks such as `[redacted:API_KEY]`.

- A secret is either a value that was learned from the environment or a file (`finding`), or is
  recognised by its form wherever it appears (`forms`).
- Only secrets are hidden. The more a value looks like an ordinary word, the fewer the places in
  which it is hidden (`shapes.Reach`).
- A mark is a name for one exact text, so that the text can be put back (`marks`). No mark covers a
  line break, so line numbers stay right.
- Nothing here touches the user's files. `engine/access/secrets.py` does that for a session.

`redactor` is the entry point.
"""
