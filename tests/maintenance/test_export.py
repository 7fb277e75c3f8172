import json
import zipfile
from html.parser import HTMLParser

from tests.support.cli import bash, call, say

SCRIPTS = {
    "Do the task.": [
        bash("echo two > a; seq 20000"),
        call("task", prompt="Child"),
        say("Done."),
        bash("cat a b"),
        say("Again."),
    ],
    "Child": [bash("echo child > b"), say("Did it.")],
}


def test_an_imported_session_shows_replays_diffs_forks_resumes_and_rewinds(redea, other):
    redea.write("a", "one\n")
    redea.run(SCRIPTS)
    archive, copy = other.root / "s.redea", other.root / "copy"
    assert redea("export", "s", "-o", archive).stderr == ""
    assert other("import", archive).stdout == "s\n"
    assert len(json.loads(other("sessions", "--all", "--json").stdout)) == 2
    assert "Did it." in other("show", "s").stdout
    assert other("diff", "s").stdout == redea("diff", "s").stdout != ""
    assert "-C" in other("rewind", "s", 4, "--yes", status=2).stderr
    other("fork", "s", "-C", copy)
    assert (copy / "a").read_text() + (copy / "b").read_text() == "two\nchild\n"
    other("resume", "s", "-C", copy, *other.serve(SCRIPTS), "More.")
    assert other.results()[-1]["text"] == "two\nchild"
    other.assert_healthy()
    other("rewind", "s", 4, "--yes")
    assert [path.read_text() for path in copy.iterdir()] == ["one\n"]
    assert redea.read("a") == "two\n"


def test_files_can_be_left_out(redea, other):
    redea.write(".env", "TOKEN=hunter2hunter2\n")
    redea.run([bash("echo MORE=1 >> .env"), say("Done.")])
    archive = other.root / "s.redea"
    assert redea("export", "s", "-o", archive, "--no-files").stderr == ""
    with zipfile.ZipFile(archive) as zipped:
        assert not any(b"hunter2" in zipped.read(name) for name in zipped.namelist())
    other("import", archive)
    assert "no record" in other("fork", "s", "-C", other.root / "copy", status=1).stderr


def test_documents_are_redacted_and_text_stays_text(redea):
    hostile = "</pre><script>alert(1)</script>\n````\n![x](y) \x1b[2J late-known-value"
    redea.run([say(hostile)], prompt="<img src=x>")
    redea.write(".env", "TOKEN=late-known-value\n")
    redea("export", "s", "-o", page := redea.root / "s.html")
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page.read_text())
    assert not {"script", "img"} & set(tags) and "alert(1)" in page.read_text()
    markdown = redea("export", "s", "--format", "markdown").stdout
    assert "`````text\n</pre>" in markdown and "\x1b" not in markdown
    assert "late-known-value" not in markdown + page.read_text()
    assert "Cannot write" in redea("export", "s", "-o", "no/such/s.md", status=1).stderr


def test_a_json_file_gets_a_trajectory_with_what_a_check_told_the_model(redea):
    check = "test -e a || ! echo $((6 * 7)) missing"
    redea.run([say("Too soon."), bash("touch a"), say("Done.")], "--verify", check)
    redea("export", "s", "-o", path := redea.root / "s.json")
    early, told, mended, _ = json.loads(path.read_text())["steps"][-4:]
    assert early["message"] == "Too soon." and mended["tool_calls"]
    assert told["source"] == "system" and "42 missing" in told["message"]


def test_an_imported_session_is_compacted_by_the_model_chosen_here(redea, other):
    redea.run([bash("echo one"), say("Done.")])
    redea("export", "s", "-o", archive := other.root / "s.redea")
    other("import", archive)
    _, model, _, url = other.serve([])
    other("compact", "s", "--set", f"model={model}", "--set", f"model.base_url={url}")
    assert [event["method"] for event in other.events("compaction")] == ["summary"]


def test_an_imported_session_shows_what_it_spent(redea):
    redea.run([bash("true"), say("Done.")])
    redea("export", "s", "-o", archive := redea.root / "s.redea")
    redea("import", archive, "--session", "copy")
    source, copy = (json.loads(redea("stats", name, "--json").stdout) for name in ("s", "copy"))
    assert source["steps"] == 2
    assert [copy[key] for key in ("steps", "calls", "input_tokens")] == [
        2,
        1,
        source["input_tokens"],
    ]
