"""The wire formats, without I/O: each has an encoder of requests and a reader of streams."""
