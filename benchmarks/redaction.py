"""Measures both kinds of redaction error on real projects, and the redactor's speed.

    python -m benchmarks.redaction CLONE...

Each project's example settings are filled with made-up secrets, and saved under their real names.
A secret counts as hidden if it is gone both from its file and when a program prints it alone.
Whatever else is hidden, in those files, the project's Markdown or its list of paths, is an error.
"""

import base64
import random
import re
import string
import subprocess
import sys
import sysconfig
import time
import uuid
from collections import Counter
from pathlib import Path

from redea.redaction.finding import secrets_in_file
from redea.redaction.redactor import Redactor

TEMPLATE = re.compile(
    r"(?:^|/)(?:\.env[^/]*|[^/]*\.env(?:\.\w+)?|env\.example|\.envs/.*|application[^/]*\.properties"
    r"|appsettings[^/]*\.json|(?:config|database|(?:docker-)?compose)\.(?:ya?ml|toml)(?:\.sample)?)$"
)
TEMPLATES_PER_PROJECT = 8
# Which settings are secrets. These are model-labelled, from the names that the projects use.
SECRET = re.compile(
    r"(?i)(?:password|_pass|_pwd|bindpw|secret|token|_s?key|_keys|apikey|salt|key_contents"
    r"|twilio_auth|erlang_cookie|^invitation_code)$"
)
NO_SECRET = re.compile(r"PUBLIC|SITE_KEY|^FEATURE_|ALLOW_EMPTY|RANDOM_ROOT")
SETTING = re.compile(
    r"""(?m)^(?P<lead>[ \t#-]*(?:export )?"?(?P<name>[\w.]+)"?[ \t]*[=:][ \t]*)(?P<quote>["']?)"""
    r"""(?P<value>.*?)(?P=quote)(?P<tail>,?(?:[ \t]+#.*)?)\r?$"""
)
URL_PASSWORD = re.compile(r"(://[\w.-]*:)[^\s/@$]+(?=@)")
WORDS = [
    "maple",
    "river",
    "otter",
    "tulip",
    "granite",
    "violet",
    "harbor",
    "falcon",
    "meadow",
    "copper",
    "walnut",
    "lantern",
]


def made_up(rng, is_password):
    """Return a secret as a person chooses it, or as a generator makes it."""

    def drawn(alphabet, length):
        return "".join(rng.choices(alphabet, k=length))

    plain = string.ascii_letters + string.digits
    generated = [
        rng.randbytes(16).hex(),
        base64.b64encode(rng.randbytes(32)).decode(),
        base64.urlsafe_b64encode(rng.randbytes(24)).decode(),
        str(uuid.UUID(bytes=rng.randbytes(16))),
        drawn(plain, rng.randint(16, 48)),
    ]
    chosen = [
        f"{rng.choice(WORDS).title()}{rng.randint(1950, 2030)}!",
        f"{rng.choice(WORDS)}{rng.randint(100, 9999)}",
        "-".join(rng.sample(WORDS, 3)),
        drawn(plain, rng.randint(8, 14)),
        drawn(plain, 1) + drawn(plain + "!%^*+_~", 15),
    ]
    return rng.choice(chosen + generated[:1] if is_password else generated)


def fill(text, rng):
    """Return a template with its secrets filled in, and those secrets by value."""
    secrets = {}

    def new(name, is_password):
        secrets[value := made_up(rng, is_password)] = name
        return value

    def setting(found):
        name, quote = found["name"], found["quote"]
        if not SECRET.search(name) or NO_SECRET.search(name):
            return found[0]
        value = new(name, re.search("(?i)pass|pw", name))
        return f"{found['lead']}{quote}{value}{quote}{found['tail']}"

    text = SETTING.sub(setting, text)
    return URL_PASSWORD.sub(lambda found: found[1] + new("a URL", True), text), secrets


def git(clone, *words):
    done = subprocess.run(["git", "-C", clone, *words], capture_output=True, check=True)
    return done.stdout.decode(errors="replace")


def measure(clone, totals):
    paths = git(clone, "ls-tree", "-r", "--name-only", "HEAD")
    rng = random.Random(paths)
    templates = list(filter(TEMPLATE.search, paths.splitlines()))[:TEMPLATES_PER_PROJECT]
    documents = [path for path in paths.splitlines() if path.endswith(".md")][:20]
    redactor, files, secrets = Redactor(), [], {}
    for path in templates:
        text, filled = fill(git(clone, "show", f"HEAD:{path}"), rng)
        name = re.sub(r"\.(?:example|sample|template|dist)\b", "", path)
        redactor.add(
            secrets_in_file(re.sub(r"(^|/)env$", r"\1.env", name), text.encode()), in_parts=True
        )
        files.append(text)
        secrets |= filled
    shown = redactor.text("\n".join([*files, *secrets]))
    for value, name in secrets.items():
        if value in shown:
            totals["missed"] += 1
            print(f"{clone}: missed {name}={value}")
    ordinary = "\n".join([*files, paths, *(git(clone, "show", f"HEAD:{x}") for x in documents)])
    for value in {x.value for *_, x in redactor.find(ordinary)}:
        if not any(value in secret or secret in value for secret in secrets):
            totals["other values hidden"] += 1
            print(f"{clone}: also hid {value[:70]!r}")
    totals.update(projects=bool(secrets), files=len(files), secrets=len(secrets))
    totals["ordinary words"] += len(ordinary.split())


def speed():
    """Stream 200 MB of Python's own source through a redactor that knows 200 secrets."""
    rng = random.Random(0)
    dotenv = "".join(f"TOKEN_{n}={made_up(rng, n % 2)}\n" for n in range(200))
    redactor = Redactor()
    redactor.add(secrets_in_file(".env", dotenv.encode()), in_parts=True)
    source = b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    chunks = [source[at : at + 65_536] for at in range(0, 4_000_000, 65_536)]
    stream, began = redactor.stream(), time.perf_counter()
    for chunk in chunks * 50:
        stream.feed(chunk)
    print(f"{50 * sum(map(len, chunks)) / 1e6:.0f} MB in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    found = Counter()
    for argument in sys.argv[1:]:
        measure(argument, found)
    print(", ".join(f"{name}: {count:,}" for name, count in found.items()))
    speed()
