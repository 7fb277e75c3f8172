import os

from tests.support.cli import bash, call, say


def test_one_trace_across_kill_9_and_a_subagent(redea, receiver):
    redea.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.url
    receiver.status = 503  # so that the first process leaves all of its spans to the second
    errand = call("task", prompt="PRIVATE errand", agent="explore")
    script = {
        "Do the task": [bash("echo PRIVATE > began; sleep 300"), errand, say("PRIVATE")],
        "PRIVATE errand": [say("PRIVATE")],
    }
    process = redea.start(script)
    redea.await_file("began")
    process.kill()
    process.wait()
    receiver.status = 200
    redea("resume", "s")
    names = {span.span_id: span.name for span in receiver.spans} | {b"": None}
    assert sorted((span.name, names[span.parent_span_id]) for span in receiver.spans) == [
        *[("chat scripted", "invoke_agent redea")] * 3,
        ("chat scripted", "invoke_agent subagent"),
        ("execute_tool bash", "invoke_agent redea"),
        ("execute_tool task", "invoke_agent redea"),
        ("invoke_agent redea", None),
        ("invoke_agent subagent", "execute_tool task"),
    ]
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert b"PRIVATE" not in b"".join(receiver.accepted)


def test_a_collector_that_never_answers_costs_only_a_warning(redea, receiver):
    receiver.status = None
    done = redea.run([bash("true"), say("Done.")], "--set", f"trace.endpoint={receiver.url}")
    assert done.stdout == "Done.\n"
    assert done.stderr.count("The trace is incomplete") == 1


def test_gc_keeps_the_bookmark_so_that_no_span_is_sent_again(redea, receiver):
    redea.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.url
    redea.run([say("One."), say("Two.")])
    (bookmark,) = (redea.home / "spool").iterdir()
    os.utime(bookmark, (0, 0))
    redea("gc")
    redea("resume", "s", "More.")
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans) == 4


def test_a_check_is_a_span(redea, receiver):
    redea.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver.url
    redea.run([say("Done.")], "--verify", "true PRIVATE")
    assert [span.name for span in receiver.spans].count("check") == 1
    assert b"PRIVATE" not in b"".join(receiver.accepted)
