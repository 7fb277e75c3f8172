"""The HTTP API over many sessions, its web page, and the client that `redea attach` uses.

Every request passes `guard`, which wants a token for all but a few named paths. A route is a
function that is declared with `routing.route`. No session may do more than the server's own
settings allow. The server stores only tokens, and reads everything else from the logs.
"""
