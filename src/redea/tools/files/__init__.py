"""The tools that read, search and change files.

- A file is changed only if it is still the version that the model last saw.
- Bytes outside a change stay as they were, whatever the encoding and line endings.
- The model sees secrets only as redaction marks, and a mark that it writes back becomes the secret
  again.
"""
