"""Which values in an environment or a `.env` file are secret.

Hiding a harmless value does damage too: every `postgres` or `3000` in every output would go.
"""

import re
from collections.abc import Iterator, Mapping

from redea.files import decode

SHORTEST = 6

_SECRET_NAME = (
    r"(?:^|_)(?:[A-Z]*(?:SECRET|TOKEN|PASSWORD|PASSWD)|(?:API|ACCESS|PRIVATE|SECRET)?KEY"
    r"|PASS|PASSPHRASE|PW|PAT|CREDENTIAL|AUTH|SALT|PEPPER|COOKIE)S?(?:_|$)|_PWD$"
)
_ABOUT_A_SECRET = (
    r"_(?:FILE|PATH|DIR|SOCK|URL|URI|ENDPOINT|HOST|DOMAIN|NAME|USER|USERNAME|EMAIL|TYPE|MODE|METHOD"
    r"|PROVIDER|HEADER|PREFIX|ALGORITHM|TTL|TIMEOUT|LIFETIME|EXPIRY|EXPIRES(?:_IN)?|LIMIT|LENGTH)$"
    r"|(?:^|_)(?:PUBLIC|PUBLISHABLE|MAX|MIN)_|^GIT_CONFIG_KEY_"
)
_PLACEHOLDER = (
    r"(?i)(?:my|your|the|test|dev|dummy|fake|example|sample)?[-_ ]?(?:api)?[-_ ]?"
    r"(?:key|token|secret|password|pass)(?:[-_ ]?here)?"
    r"|change[-_ ]?(?:me|this|it)|placeholder|redacted|example|default|testing|development"
    r"|production|staging|localhost|postgres(?:ql)?|mariadb|mongodb|rabbitmq|minioadmin|elastic"
    r"|ollama|docker|enabled|disabled|required|optional|undefined|bearer|not[-_ ]?(?:needed|set)"
    r"|(.)\1*|<.*>|\$\{.*\}|\$[A-Z_]+|[\d.:]+\.[\d.:]+|(?:~|\.{0,2})/[\w./-]{0,200}"
)
# `KEY` alone also means the key of a map or a table, whose value is a name from the source code.
_OPENS_SOMETHING = (
    r"(?:^|_)(?:API|ACCESS|PRIVATE|PRIV|ENCRYPT(?:ION)?|DECRYPT(?:ION)?|ENC|CRYPTO?|CIPHER|AES|HMAC"
    r"|JWT|SIGN(?:ING)?|MASTER|ADMIN|ROOT|APP|APPLICATION|LICEN[CS]E|CLIENT|CONSUMER|SERVICE|ACCOUNT"
    r"|SUBSCRIPTION|DEPLOY|SSH|SHARED|WEBHOOK|SECURITY|OPENAI|ANTHROPIC|AZURE|AWS|STRIPE)_"
)
_OF_DATA = (
    r"(?:^|_)(?:CACHE|SORT|ORDER|GROUP|STORAGE|PARTITION|PRIMARY|FOREIGN|RANGE|SHARD|INDEX|LOOKUP"
    r"|ROUTING|ROW|ID)_KEYS?$"
)
_WORD = r"(?:[a-z]{1,14}+|[A-Z][a-z]{1,13}+|[A-Z]{1,14}+(?![a-z]))"
_IDENTIFIER = rf"_{{0,2}}{_WORD}(?:[_.:,-]?{_WORD}){{0,5}}(?:[_.:-]?v?\d{{1,2}})?"
_URL_PASSWORD = r"://[^\s/:@]*+:([^\s/]{1,512})@"
_URL_PARAMETER = r"[?&](?:ssl)?password=([^\s&]{1,512})"
_ASSIGNMENT = (
    r"""(?m)^[ \t]*+(?:export[ \t]++)?([\w.-]++)[ \t]*+[=:][ \t]*+"""
    r"""(?:"((?:[^"\\]|\\[\s\S])*+)"|'([^']*+)'|(.*))"""
)


def secrets_in_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Values whose names say that they are secret, and passwords inside URLs."""
    return dict(
        found
        for name, value in environ.items()
        for found in _declared(name, value)
        # Any other name here may be the variable of a provider that the user has added.
        if not (re.search(_OF_DATA, _words(name)) and _is_identifier(name, value))
    )


def secrets_in_dotenv(data: bytes) -> dict[str, str]:
    """As for an environment, and also values that look random, whatever their names."""
    labels: dict[str, str] = {}
    taken: set[str] = set()
    for name, double, single, bare in re.findall(_ASSIGNMENT, _decoded(data)):
        value = double or single or re.split(r"(?:^|\s)#", bare)[0].strip()
        if _is_identifier(name, value):
            continue
        found = list(_declared(name, value)) or list(_random(name, value))
        if found and "\\" in double:
            # A program prints the value with its escapes resolved; `cat` prints it as written.
            found.append((name, re.sub(r"\\([\\\"$])", r"\1", double.replace("\\n", "\n"))))
        for label, secret in found:
            labels.setdefault(secret, f"{label}.{len(labels)}" if label in taken else label)
            taken.add(label)
    return {label: secret for secret, label in labels.items()}


def _decoded(data: bytes) -> str:
    """Return the file as `read` shows it, and then as a command's output does if that differs."""
    as_output = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", "replace"))
    return "\n".join(dict.fromkeys([decode(data), as_output]))


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).upper()


def _is_identifier(name: str, value: str) -> bool:
    """As in `SORT_KEY=created_at`: plain words, under a name that says no more than "key"."""
    rest, keys = re.subn(r"(?<=_)KEYS?(?=_|$)", "", _words(name))
    if not keys or re.search(_SECRET_NAME, rest) or re.search(_OPENS_SOMETHING, rest):
        return False
    runs = re.findall(r"[A-Za-z0-9]+", value)
    return bool(re.fullmatch(_IDENTIFIER, value)) and not any(map(_looks_random, runs))


def _declared(name: str, value: str) -> Iterator[tuple[str, str]]:
    words = _words(name)
    if "://" in value and (
        password := re.search(_URL_PASSWORD, value) or re.search(_URL_PARAMETER, value)
    ):
        if not _harmless(password[1]):
            yield name, password[1]
    elif re.search(_SECRET_NAME, words) and not (
        re.search(_ABOUT_A_SECRET, words) or _harmless(value)
    ):
        yield name, value.strip()


def _random(name: str, value: str) -> Iterator[tuple[str, str]]:
    runs = [run for run in re.findall(r"[A-Za-z0-9]{12,}", value) if _looks_random(run)]
    if "://" in value or " " in value or value.startswith(("/", "~", ".")):
        yield from ((name, run) for run in runs)
    elif runs:
        yield name, value


def _looks_random(run: str) -> bool:
    """Words change between capitals, small letters and digits seldom, and keys all the time."""
    return len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) >= max(4, len(run) // 4)


def _harmless(value: str) -> bool:
    value = value.strip()
    if len(value) < SHORTEST:
        return True
    random_path = value.startswith("/") and len(value) > 20 and _looks_random(value)
    return not random_path and re.fullmatch(_PLACEHOLDER, value) is not None
