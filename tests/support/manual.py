"""The examples in today's manual, and those in the manual of the release."""

import json
import re
from pathlib import Path

from tests.support.released import FIXTURES, RELEASE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def blocks(language):
    return {
        f"{page.relative_to(ROOT).with_suffix('')}-{number}": code
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    }


def examples():
    return {path.name: path.read_text() for path in sorted(ROOT.glob("examples/*.py"))}


def programs():
    return blocks("python") | examples()


def released_manual():
    return json.loads((FIXTURES / "manual.json").read_text())


def changed_programs():
    """Each released program that is not among today's, or that imports an example which is not.

    With its code come the examples that it may import.
    """
    then, now = released_manual(), programs()
    changed = [Path(name).stem for name, code in then["examples"].items() if now.get(name) != code]
    return {
        f"{RELEASE}-{name}": (code, then["examples"])
        for name, code in (then["python"] | then["examples"]).items()
        if code not in now.values()
        or any(re.search(rf"\b(from|import) {module}\b", code) for module in changed)
    }


def changed_settings():
    """Each released example of settings that is not among today's."""
    then, now = released_manual()["toml"], blocks("toml").values()
    return {f"{RELEASE}-{name}": text for name, text in then.items() if text not in now}
