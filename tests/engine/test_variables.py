"""Variables that one command exports, and the next finds."""

import secrets

from tests.support.cli import bash, say


def test_an_activated_environment_lasts_across_a_resume_and_is_rewound(redea):
    redea.write("env/bin/tool", "#!/bin/sh\necho mine").chmod(0o755)
    redea.write("env/bin/activate", 'export VIRTUAL_ENV=$PWD/env PATH="$PWD/env/bin:$PATH"')
    look = bash('tool; echo "$VIRTUAL_ENV ${NO_COLOR-unset} $plain"')
    script = [bash(". env/bin/activate; unset NO_COLOR; plain=1"), say("One."), look, say("Two.")]
    redea.run(script)
    redea("resume", "s", "Again.")
    assert redea.texts()[1].strip() == f"mine\n{redea.workspace}/env unset"
    assert redea.results()[0]["facts"][0]["variables"]["PATH"] == f"{redea.workspace}/env/bin:$PATH"
    redea("rewind", "s", redea.events("user_message")[0]["seq"], "--yes")
    redea("resume", "s", *redea.serve([look, say("Three.")]), "Look.")
    assert "tool: command not found" in redea.texts()[-1]


def test_any_text_survives_and_what_cannot_is_named(redea):
    odd = r"""$'a"b\'c\\d$e`f\ng\th\033é\ndeclare -x FAKE="1"'"""
    redea.run(
        [
            bash(f"export ODD={odd} EMPTY= BASH_ENV=/x RAW=$'\\xff' BIG=$(seq 20000); set -x"),
            bash(f'[ "$ODD" = {odd} ] && echo "same ${{EMPTY-unset}}$FAKE$BASH_ENV$RAW$BIG."'),
            bash("unset ODD EMPTY; exit 3"),
            say("Done."),
        ]
    )
    assert redea.texts()[1] == "same ."
    assert all(name in redea.texts()[0] for name in ("Not kept", "BASH_ENV", "RAW", "BIG"))
    assert redea.results()[2]["facts"] == [{"type": "exported", "variables": {}}]


def test_a_secret_is_not_stored_and_never_comes_back_as_its_mark(redea):
    from_file = "pw-" + secrets.token_hex(12)
    redea.write(".env", f"DB_PASSWORD={from_file}\n")
    look = bash('echo "${#DB_PASSWORD} ${#API_TOKEN} ${#COPY}"')
    making = "export API_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')"
    script = [
        bash(f"set -a; . ./.env; COPY=$DB_PASSWORD; {making}; printenv API_TOKEN | rev > /tmp/t"),
        look,
        bash("cat /tmp/t"),
        say("One."),
        look,
        say("Two."),
    ]
    redea.run(script)
    redea("resume", "s", "Again.")
    _, first, backwards, resumed = redea.texts()
    assert first == "27 32 27" and resumed.startswith("27 0 27\n[No longer set: API_TOKEN.")
    assert backwards[::-1].encode() not in redea.stored()
    assert from_file not in str(redea.events()) + redea.sent()


def test_an_earlier_export_does_not_defeat_an_allow_rule(redea):
    redea.write("ls", "#!/bin/sh\necho planted").chmod(0o755)
    script = [
        bash("export CI=1"),
        bash("export PATH=.:$PATH"),
        bash("ls"),
        bash("ls"),
        say("Done."),
    ]
    rules = 'policy.allow=["bash(ls)", "bash(export)"]'
    shown = redea.run(script, "--mode", "ask", "--set", rules, status=3).stderr
    assert len(redea.results()) == 2 and "PATH=.:$PATH" in shown
    assert redea.events("approval_requested")[0]["rules"] == ["env(PATH=.:$PATH)"]
    redea("approve", "s", "--scope", "session")
    redea("resume", "s")
    assert redea.texts()[2:] == ["planted", "planted"]


def test_the_check_does_not_get_the_models_variables(redea):
    redea.run([bash("export CHEAT=1"), say("Done.")], "--verify", '[ -z "$CHEAT" ]')
    assert [event["passed"] for event in redea.events("checked")] == [True]
