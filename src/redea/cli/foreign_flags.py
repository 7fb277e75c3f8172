"""Names redea's way for each flag of Claude Code or of `codex exec` that it does not take."""

from collections.abc import Sequence

from redea.errors import UsageError

_ONLY_WITH_P = """--output-format --max-turns --allowedTools --allowed-tools --disallowedTools
    --disallowed-tools --append-system-prompt --permission-mode --mcp-config --verbose"""
_OUR_WAY = {
    _ONLY_WITH_P: "It works with -p",
    "--dangerously-skip-permissions --allow-dangerously-skip-permissions --full-auto --yolo "
    "--dangerously-bypass-approvals-and-sandbox": (
        "In the sandbox nothing is asked by default. Without one: --sandbox none --mode auto"
    ),
    "--ask-for-approval -a -s --restricted --permission-prompts": "Use --mode or --sandbox",
    "--permission-prompt-tool": "Use `redea approve`, or a PreToolUse hook",
    "--max-budget-usd": "Use --max-cost",
    "--fallback-model": "Use --set model.fallback=MODEL",
    "--json-schema --output-schema": "Use --schema FILE",
    "--system-prompt --system-prompt-file": "Use --set prompt.role=TEXT",
    "--append-system-prompt-file": 'Use -p with --append-system-prompt "$(cat FILE)"',
    "--session-id --name -n": "Use --session",
    "--fork-session": "Use `redea fork`",
    "--worktree -w": "Use --isolate",
    "--tools": 'Use --set \'tools.builtin=["read", "search"]\'',
    "--settings --config -c --profile --enable --disable --autocompact --betas": (
        "Use --set KEY=VALUE. `redea config` lists the keys"
    ),
    "--setting-sources --bare --safe-mode --strict-mcp-config --disable-slash-commands": (
        "Use --set project.foreign_files=false, or --set run.standalone=true"
    ),
    "--agent --agents": "Define agents in .claude/agents/, or in the setting `agents`",
    "--plugin-dir --plugin-url": "Use --extension FILE",
    "--input-format --replay-user-messages": "Use `redea send`, or `redea acp`",
    "--include-partial-messages --include-hook-events --forward-subagent-text --debug -d "
    "--debug-file --experimental-json": "Use --json, or `redea log`",
    "--no-session-persistence --ephemeral": "Use `redea purge` afterwards",
    "--bg --background --cloud --environment": "Use `redea submit`",
    "--remote-control --teleport --desktop": "Use `redea serve`",
    "--ide": "Use `redea acp`",
    "--output-last-message -o": "The answer is all of the standard output, so use > FILE",
    "--cd": "Use -C",
    "-m": "Use --model",
    "-i --file": "Use --image for a picture, and name any other file in the prompt",
    "--oss --local-provider": "Use --model local, or --model ollama/NAME",
    "--search": "The `web` tool searches by default",
    "--skip-git-repo-check --color --brief --chrome --no-chrome --tmux --from-pr "
    "--ax-screen-reader --allow-account-switch --exclude-dynamic-system-prompt-sections "
    "--prompt-suggestions --system-prompt-snapshot": "redea has nothing like it, so leave it out",
}


def refuse_foreign_flags(unknown: Sequence[str]) -> None:
    for flag in (word.partition("=")[0] for word in unknown):
        for flags, way in _OUR_WAY.items():
            if flag in flags.split():
                raise UsageError(f"{flag} is another harness's flag. {way}.")
