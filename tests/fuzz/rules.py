"""Any text is a rule or is refused as one, and any script gets a verdict. No script is run."""

from redea.policy.grammar import check_rule
from redea.policy.shell.effects import named_paths
from tests.fuzz.damage import damaged
from tests.policy.test_rules import edit, policy, read, shell
from tests.policy.test_rules_fuzz import NOISE, script

WORDS = "a é \0 \x01 \ud800 * ** ? , ~ / .. sh -c env xargs -I find -exec cd rm eval sudo"
PIECES = [*NOISE, *WORDS.split(), *(f"{word} " for word in WORDS.split()), "{a,b}", "$(a)", "a;"]
RULES = ["git push", "bash(rm -rf:*)", "tool(mcp__a__*)", "read(**/a/*.env)", "Edit(/src/**)"]
GUARDS = {"deny": ["a b", "read(a/*)"], "ask": ["rm -r", "edit(*a)"]}


def generate(chance):
    loose = "".join(chance.choices(PIECES, k=chance.randrange(12)))
    text = damaged(chance, chance.choice([script(chance), loose]), PIECES)
    return text, damaged(chance, chance.choice([*RULES, loose]), PIECES)


def check(given):
    text, rule = given
    verdict = policy("ask", **GUARDS).judge(shell(text))
    if verdict.rules:  # what is offered for "always" is enough
        assert policy("ask", verdict.rules, **GUARDS).judge(shell(text)).decision == "allow"
    assert all(path.startswith("/") for path in named_paths(text, "/ws"))
    try:
        check_rule(rule)
    except ValueError:
        return
    for subject in (shell(text[:1000]), read("/ws/a/b.env"), edit(f"/ws/{'a' * 200}")):
        assert policy(deny=[rule]).judge(subject).decision
        assert policy("ask", allow=[rule]).judge(subject).decision
