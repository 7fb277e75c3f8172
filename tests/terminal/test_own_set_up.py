"""The user's own commands, models and files in the terminal."""

from tests.support.cli import say


def test_the_users_review_replaces_the_built_in_one(redea, launch):
    redea.write(
        ".claude/commands/review.md", "---\ndescription: Our checklist\n---\nReview it my way."
    )
    terminal = launch([say("Fine.")])
    terminal.press("/review")
    terminal.expect("Our checklist")
    terminal.press("\r")
    terminal.expect("● Fine.")
    assert "Review it my way." in redea.sent()


def test_a_model_is_chosen_by_its_short_name(redea, launch):
    terminal = launch([say("Fine.")])
    terminal.press("/model ")
    terminal.expect("anthropic/claude-haiku")
    terminal.press("opus")
    terminal.expect("❯ /model opus")
    terminal.press("\r")
    terminal.expect("Ask anything", "claude-opus")
    terminal.send("Hello.")
    terminal.expect("● Fine.")
    assert redea.turns[0].body["model"].startswith("claude-opus")


def test_completion_offers_ignored_files_last(redea, launch):
    for name, text in {".gitignore": "dist/", "dist/calc.min.js": "", "src/a/calc.js": ""}.items():
        redea.write(name, text)
    terminal = launch([])
    terminal.press("@calc")
    terminal.expect("src/a/calc.js", "dist/calc.min.js")
