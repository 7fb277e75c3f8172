"""`login` and `logout`: sign in to a subscription, and out of it."""

import contextlib
import os
import signal
import threading
import webbrowser

from redea.cli.command import Arguments, argument, command, say, warn
from redea.config.loading import configure
from redea.config.paths import find_paths, host_path
from redea.inference import catalog
from redea.inference.auth import chatgpt
from redea.inference.auth.chatgpt_sign_in import SignIn
from redea.inference.settings import MODEL


@command(
    argument("provider", choices=[chatgpt.PROVIDER], help="the subscription"),
    argument("--new-account", action="store_true", help="use another account or workspace"),
    argument("--no-browser", action="store_true", help="only print the address"),
)
async def login(args: Arguments) -> int:
    # This waits without awaiting, so asyncio's own handler would never act on Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    paths = find_paths(os.environ)
    # Not this folder's settings: a project has no say in where its user signs in.
    settings = configure(paths, os.environ, "/", {}, args.layers).settings
    profile = catalog.resolve(args.provider, settings, os.environ)
    stored = chatgpt.ChatGptLogin(paths.logins, os.environ)
    attempt = SignIn(stored, profile, is_new_account=args.new_account)
    with attempt.listening() as address:
        warn(
            f"Continue with ChatGPT at this address:\n\n{address}\n",
            "If the browser is on another machine, its last page will not load. "
            "Paste that page's address here.",
        )
        threading.Thread(target=_take_pasted, args=[attempt], daemon=True).start()
        if not args.no_browser:
            os.environ["PATH"] = host_path(paths, os.environ, os.getcwd(), ())
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        email = attempt.finish()
    say(f"Signed in{email and f' as {email}'}.")
    if catalog.provider_of(chosen := settings[MODEL]) in ("", chatgpt.PROVIDER):
        say("You're using your ChatGPT plan, unless you name another provider's model.")
    else:
        say(f"Your settings choose {chosen}. To use your ChatGPT plan, pass --model chatgpt.")
    say("Manage usage: https://chatgpt.com/settings/usage")
    return 0


def _take_pasted(attempt: SignIn) -> None:
    # Unbuffered, since Python cannot exit while a thread holds the lock of sys.stdin.
    with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as lines:
        for line in filter(bytes.strip, lines):
            if not attempt.offer(line.decode(errors="replace")):
                warn("That is not this sign-in's address. It begins with http://127.0.0.1.")


@command(argument("provider", nargs="?", choices=[chatgpt.PROVIDER], help="the subscription"))
async def logout(args: Arguments) -> int:
    stored = chatgpt.ChatGptLogin(find_paths(os.environ).logins, os.environ)
    if not stored.exists:
        say("You are not signed in.")
    elif stored.sign_out():
        say("Signed out of ChatGPT.")
    else:
        warn(
            "The tokens are deleted here, but ChatGPT did not confirm that they are revoked. "
            "Disconnect redea in ChatGPT's settings, under Security and login."
        )
        return 1
    return 0
