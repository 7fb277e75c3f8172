"""`redea config set` changes one setting, and leaves the rest of the file as it was."""

import json

import pytest

from redea.config.loading import typed_value
from redea.config.paths import find_paths
from redea.config.saving import save_setting


@pytest.mark.parametrize(
    ("before", "key", "text", "after"),
    [
        ("", "mode", "ask", 'mode = "ask"\n'),
        ('mode = "auto"  # why\n', "mode", "ask", 'mode = "ask"  # why\n'),
        ('mode = "ask"', "budget.steps", "5", 'mode = "ask"\nbudget.steps = 5\n'),
        ("# a\r\nbudget.steps = 1\r\n", "budget.steps", "5", "# a\r\nbudget.steps = 5\r\n"),
        ('"budget.steps" = 1\n', "budget.steps", "5", '"budget.steps" = 5\n'),
        ("[budget] # b\ncost = 1\n", "budget.steps", "5", "[budget] # b\ncost = 1\nsteps = 5\n"),
        (
            "[budget]\ncost = 1\n",
            "model.effort",
            "low",
            'model.effort = "low"\n\n[budget]\ncost = 1\n',
        ),
        (
            'model = "a/b" # m\n',
            "model.effort",
            "low",
            'model.name = "a/b" # m\nmodel.effort = "low"\n',
        ),
        ("", "network.allow", "pypi.org", 'network.allow = ["pypi.org"]\n'),
        ("", "goal", "42", 'goal = "42"\n'),
        ("", "model.price", "{input=1,output=2}", "model.price = {input = 1, output = 2}\n"),
        (
            "# a\nbudget.steps = 1\nbudget.cost = 2\n",
            "budget.steps",
            None,
            "# a\nbudget.cost = 2\n",
        ),
        ('ext.a = 1\nmode = "ask"\n', "ext.b.c", "2", 'ext.a = 1\next.b = {c = 2}\nmode = "ask"\n'),
        (
            "budget.cost = 1\ngoal = 'a'\nbudget.seconds = 2\n",
            "budget.steps",
            "5",
            "budget.cost = 1\nbudget.steps = 5\ngoal = 'a'\nbudget.seconds = 2\n",
        ),
        ("[ext.a]\nb = 1\n", "ext.c", "2", "[ext]\nc = 2\n\n[ext.a]\nb = 1\n"),
    ],
)
def test_the_files_comments_and_layout_stay(redea, before, key, text, after):
    file = redea.write(redea.home / "config.toml", before)
    save_setting(find_paths(redea.env), redea.env, str(redea.workspace), key, text, project=False)
    assert file.read_bytes().decode() == after


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_files_encoding_and_line_ends_stay(redea, encoding):
    before = "# Réglages de l'équipe, à ne pas déplacer\r\n[budget]\r\ncost = 1\r\n"
    file = redea.write(redea.home / "config.toml", before.encode(encoding))
    save_setting(
        find_paths(redea.env), redea.env, str(redea.workspace), "budget.steps", "5", project=False
    )
    assert file.read_bytes() == f"{before}steps = 5\r\n".encode(encoding)


def test_a_session_reads_a_value_as_the_file_does():
    assert [typed_value(key, "42") for key in ("goal", "budget.steps")] == ["42", 42]


def test_the_command_refuses_mistakes_and_keeps_links_and_trust(redea):
    real = redea.write("../dotfiles.toml", "# Mine.\n")
    real.chmod(0o600)
    redea.home.mkdir(exist_ok=True)
    (redea.home / "config.toml").symlink_to(real)
    redea("config", "set", "mode=ask")
    for words, reason in {
        ("set", "mode", "wild"): "Choose from",
        ("set", "mdoe", "ask"): "Did you mean `mode`",
        ("set", "mode"): "KEY VALUE",
        ("unset", "goal"): "does not set",
    }.items():
        assert reason in redea("config", *words, status=2).stderr
    assert real.read_text() == '# Mine.\nmode = "ask"\n' and real.stat().st_mode & 0o777 == 0o600

    assert "redea trust" in redea("config", "set", "--project", "network.allow", "a.org").stdout
    redea("trust")
    redea("config", "set", "network.allow", "b.org", "--project")
    assert json.loads(redea("config", "--json").stdout)["network.allow"]["value"] == ["b.org"]
    assert "outranks it" in redea("config", "set", "network.allow", "c.org").stdout
    (project := redea.workspace / ".redea/config.toml").unlink()
    project.symlink_to(real)
    assert "leads out" in redea("config", "set", "--project", "mode", "auto", status=2).stderr


def test_saves_at_the_same_time_all_stay(redea):
    keys = ["task.depth", "task.parallel", "task.total", "budget.steps"]
    for saving in [redea.spawn("config", "set", key, 3) for key in keys]:
        assert saving.wait() == 0
    assert (redea.home / "config.toml").read_text().count("= 3") == len(keys)
