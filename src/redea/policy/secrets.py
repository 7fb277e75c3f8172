"""Finds the secret values in an environment or a `.env` file.

Hiding a harmless value does damage too, since every `postgres` or `3000` in every output would be
redacted. So placeholders, short values and plain identifiers are left out.
"""

import codecs
import re
from collections.abc import Iterator, Mapping

from redea.files import encoding_of

MIN_SECRET_LENGTH = 6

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
_CREDENTIAL_KEY_NAME = (
    r"(?:^|_)(?:API|ACCESS|PRIVATE|PRIV|ENCRYPT(?:ION)?|DECRYPT(?:ION)?|ENC|CRYPTO?|CIPHER|AES|HMAC"
    r"|JWT|SIGN(?:ING)?|MASTER|ADMIN|ROOT|APP|APPLICATION|LICEN[CS]E|CLIENT|CONSUMER|SERVICE|ACCOUNT"
    r"|SUBSCRIPTION|DEPLOY|SSH|SHARED|WEBHOOK|SECURITY|OPENAI|ANTHROPIC|AZURE|AWS|STRIPE)_"
)
_DATA_KEY_NAME = (
    r"(?:^|_)(?:CACHE|SORT|ORDER|GROUP|STORAGE|PARTITION|PRIMARY|FOREIGN|RANGE|SHARD|INDEX|LOOKUP"
    r"|ROUTING|ROW|ID)_KEYS?$"
)
_WORD = r"(?:[a-z]{1,14}+|[A-Z][a-z]{1,13}+|[A-Z]{1,14}+(?![a-z]))"
_IDENTIFIER = rf"_{{0,2}}{_WORD}(?:[_.:,-]?{_WORD}){{0,5}}(?:[_.:-]?v?\d{{1,2}})?"
_URL_PASSWORD = r"://[^\s/:@]*+:([^\s/]{1,512})@"
_URL_PARAMETER = r"[?&](?:ssl)?password=([^\s&]{1,512})"
# More lenient than a .env library, which would drop `NAME: value`, a quoted value that more text
# follows, and the lines after an unclosed quote. A secret is hidden even if no program can load it.
_ASSIGNMENT = (
    r"""(?m)^[ \t]*+(?:export[ \t]++)?([\w.-]++)[ \t]*+[=:][ \t]*+"""
    r"""(?:"((?:[^"\\]|\\[\s\S])*+)"|'([^']*+)'|(.*))"""
)


def secrets_in_environ(environ: Mapping[str, str]) -> dict[str, str]:
    """Return, by name, the values whose names say that they are secret, and URLs' passwords."""
    return dict(
        found
        for name, value in environ.items()
        for found in _secrets_by_name(name, value)
        # Stricter than for a .env file: any other `…_KEY` may belong to a user's own provider.
        if not (re.search(_DATA_KEY_NAME, _words(name)) and _is_identifier(name, value))
    )


def secrets_in_dotenv(data: bytes) -> dict[str, str]:
    """Return what `secrets_in_environ` would, and also any value that looks random."""
    labels: dict[str, str] = {}
    taken: set[str] = set()
    for name, double, single, bare in re.findall(_ASSIGNMENT, _decoded(data)):
        value = double or single or re.split(r"(?:^|\s)#", bare)[0].strip()
        if _is_identifier(name, value):
            continue
        found = list(_secrets_by_name(name, value)) or list(_random_parts(name, value))
        if found and "\\" in double:
            # A program prints the value with its escapes resolved; `cat` prints it as written.
            found.append((name, re.sub(r"\\([\\\"$])", r"\1", double.replace("\\n", "\n"))))
        for label, secret in found:
            labels.setdefault(secret, f"{label}.{len(labels)}" if label in taken else label)
            taken.add(label)
    return {label: secret for secret, label in labels.items()}


def _decoded(data: bytes) -> str:
    """Return the file's text in each form in which the model could see it, one after another."""
    # `read` detects the encoding, a command's output is UTF-8, and the sandbox's own search falls
    # back on cp1252. A misread byte order mark would hide the first name.
    body = data.removeprefix(codecs.BOM_UTF8)
    codec = (data and encoding_of(data)) or "utf-8"
    forms = [body.decode(codec, "replace"), body.decode("utf-8", "replace")]
    if "\ufffd" in forms[1]:
        forms.append(body.decode("cp1252", "replace"))
    return re.sub(r"\r\n?", "\n", "\n".join(dict.fromkeys(forms)))


def _words(name: str) -> str:
    """Return a name in UPPER_SNAKE_CASE."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).upper()


def _is_identifier(name: str, value: str) -> bool:
    """Return whether this is like `SORT_KEY=created_at`: plain words, named only as a "key"."""
    rest, keys = re.subn(r"(?<=_)KEYS?(?=_|$)", "", _words(name))
    if not keys or re.search(_SECRET_NAME, rest) or re.search(_CREDENTIAL_KEY_NAME, rest):
        return False
    runs = re.findall(r"[A-Za-z0-9]+", value)
    return bool(re.fullmatch(_IDENTIFIER, value)) and not any(map(_looks_random, runs))


def _secrets_by_name(name: str, value: str) -> Iterator[tuple[str, str]]:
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


def _random_parts(name: str, value: str) -> Iterator[tuple[str, str]]:
    """Yield the value if it looks random. Of a URL, path or phrase, yield only the random parts."""
    runs = [run for run in re.findall(r"[A-Za-z0-9]{12,}", value) if _looks_random(run)]
    if "://" in value or " " in value or value.startswith(("/", "~", ".")):
        yield from ((name, run) for run in runs)
    elif runs:
        yield name, value


def _looks_random(run: str) -> bool:
    """Return whether the text often switches between capitals, small letters and digits."""
    return len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) >= max(4, len(run) // 4)


def _harmless(value: str) -> bool:
    value = value.strip()
    if len(value) < MIN_SECRET_LENGTH:
        return True
    random_path = value.startswith("/") and len(value) > 20 and _looks_random(value)
    return not random_path and re.fullmatch(_PLACEHOLDER, value) is not None
