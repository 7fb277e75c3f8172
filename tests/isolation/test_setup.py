"""`setup.command` outside the fleet."""

from tests.support.repositories import new_repository

INSTALL = "mkdir -p node_modules && echo ran >> node_modules/runs && echo made > lock.txt"


def test_a_copy_is_set_up_once_and_that_is_no_part_of_its_work(redea, isolate):
    new_repository(redea.workspace)
    flags = "--isolate", "--set", f"setup.command={INSTALL}"
    assert "Setting up: mkdir" in isolate("cp lock.txt mine.txt", flags=flags).stderr
    assert isolate.more("cat node_modules/runs") == "ran"
    assert "lock.txt" not in redea("diff", "s").stdout
    redea("merge", "s")
    assert redea.read("mine.txt") == "made\n"
    assert not {"lock.txt", "node_modules"} & {path.name for path in redea.workspace.iterdir()}


def test_a_failed_setup_costs_no_request_and_is_tried_again(redea, isolate):
    flags = "--isolate", "--set", "setup.command=echo No registry; exit 3"
    said = isolate("cat ready", flags=flags, status=1).stderr
    assert "No registry" in said and "the model was not asked" in said
    assert "No registry" in redea("resume", "s", status=1).stderr
    assert not redea.events("assistant_message") and not redea.events("request_failed")
    redea("resume", "s", "--set", "setup.command=echo yes > ready")
    assert redea.texts() == ["yes"]


def test_the_users_own_folder_is_set_up_only_on_request(redea, isolate):
    redea.home.mkdir(exist_ok=True)
    (redea.home / "config.toml").write_text('setup.command = "touch from-file"\n')
    isolate("true", flags=())
    assert not (redea.workspace / "from-file").exists()
    isolate("ls from-file", session="copy")
    assert redea.events("tool_result", "copy")[0]["status"] == "ok"
    isolate("true", session="asked", flags=("--set", "setup.command=touch from-flag"))
    assert "from-flag" in redea("diff", "asked").stdout
