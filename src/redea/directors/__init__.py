"""Directors add behaviour that spans turns, such as verifying the work before a run may end.

A session has a stack of them. Each may add to the next request. When the model wants to stop, each
in turn says whether it may, starting with the innermost, which is the top of the stack.

- A Director's attributes are its whole state. The log stores them by name, so renaming a built-in
  class or one of its attributes breaks stored sessions.
- The built-in Directors use only the public interface in `contract`.
"""
