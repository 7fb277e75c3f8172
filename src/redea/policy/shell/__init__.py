"""Works out which commands a shell script would run and which files it names, without running it.

`analysis` walks the tree that `syntax` parses, and asks `programs` about each command. Whatever
cannot be followed with certainty is reported as a doubt, and is never assumed to be harmless.
`effects`, `inputs` and `pushes` read the result for other parts of redea than the rules.
"""
