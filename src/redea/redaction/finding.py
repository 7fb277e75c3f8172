"""Finds the secret values in an environment, or in a file of credentials or settings."""

import base64
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache
from pathlib import PurePosixPath
from urllib.parse import unquote

from msgspec.structs import replace

from redea.files import decode
from redea.redaction.assignments import assignments
from redea.redaction.redactor import Redactor
from redea.redaction.shapes import (
    NameKind,
    Reach,
    Secret,
    is_about_a_secret,
    is_harmless,
    is_identifier,
    is_like_a_password,
    is_mixed,
    is_random,
    kind_of_name,
    named_secret,
    names_a_data_key,
)


class FileKind(Enum):
    """How likely a file is to hold secrets, going by its path."""

    CREDENTIALS = "any random value is one"
    SETTINGS = "any value under a secret's name is one"
    DATA = "a value under a secret's name is one if it looks like a password"
    OTHER = "only private keys are looked for"


_DATA = r"\.(?:json[c5]?|ya?ml|toml|ini|cfg|conf|cnf|config|properties|xml|hcl|txt)"
_CODE = r"\.(?:py|php|js|cjs|mjs|ts|rb|exs|lua|h|go)"
_SCRIPT = r"\.(?:sh|zsh|fish|ps1|bat|cmd)"
# Each of these matches the end of a path, from the start of a name.
_CREDENTIALS = rf"""
    \.env(?:rc)?(?:[._ -][^/]*)? | [^/]*\.env | \.flaskenv | \.dev\.vars[^/]* | \.envs/.+
    | [._]netrc | \.npmrc | \.yarnrc(?:\.yml)? | \.pypirc | \.pgpass | \.my\.cnf | \.s3cfg | \.boto
    | \.git-credentials | \.dockercfg | \.docker/config\.json | \.kube/config | kubeconfig[^/]*
    | \.htpasswd | \.sentryclirc | \.terraformrc | rclone\.conf | gh/hosts\.yml | \.authinfo
    | [^/]*\.(?:tfvars(?:\.json)?|key|secret|token|ppk) | \.?secrets/[^/.]+(?:\.txt)?
    | (?:[^/]*[._-])? (?:secrets?|credentials?|creds|service.?account|api.?keys?)
      (?:[._-][^/]*{_DATA}|{_DATA}|\.csv)?
    | (?:[^/]*[._-])? (?:token|password|pass) (?:\.txt)?
"""
_SETTINGS = rf"""
    \.git/config | \.gitconfig | [^/]*\.tfstate | \.mcp\.json | wp-config\.php
    | (?:local[._]?)?
      (?: config | configuration | settings | appsettings | application | database | gradle | local
        | docker-compose | compose | nuget | pip | secrets? | credentials? | env | setenv )
      (?:[._-][\w.-]+)? (?:{_DATA}|{_CODE}|{_SCRIPT})
"""
_KEYS = r"id_[^/.]+ | [^/]*[._-](?:pem|p8|asc|rsa|ed25519|key)"
_USUAL = f"{_CREDENTIALS}|{_SETTINGS}|{_KEYS}"
_NOT_REAL = rf"""
    [^/]*\.(?:example|sample|template|dist)(?:\.\w+)? | (?:locales?|i18n|lang|translations)/.*
    | [^/]*[._]spec{_CODE}
"""
# Each name that `_USUAL` matches has one of these, or begins with a dot or an underscore.
_CLUES = """env conf tfvars tfstate key secret token ppk cred account pass settings application
    database gradle local compose nuget pip id_ pem p8 asc rsa ed25519"""


def kind_of_file(path: str) -> FileKind:
    if _is_named(path, _NOT_REAL):
        return FileKind.OTHER
    if _is_named(path, _CREDENTIALS):
        return FileKind.CREDENTIALS
    if _is_named(path, _SETTINGS):
        return FileKind.SETTINGS
    return FileKind.DATA if _is_named(path, f"[^/]*(?:{_DATA}|{_SCRIPT})") else FileKind.OTHER


def usually_holds_secrets(path: str) -> bool:
    """Return whether a file is worth reading for its name alone."""
    # This is asked of every file, and few folders matter to the answer.
    *_, folder, name = f"/{path}".rsplit("/", 2)
    subject = path if _folder_matters(folder) else name
    return _is_named(subject, _USUAL) and not _is_named(path, _NOT_REAL)


def files_that_usually_hold_secrets(folder: str, names: Iterable[str]) -> list[str]:
    """Return the paths of those files in a folder that `usually_holds_secrets` accepts, quickly."""
    if not _folder_matters(folder.rpartition("/")[2]):
        has_clue = _clues().search
        names = [name for name in names if name[0] in "._" or has_clue(name.lower())]
    return [path for name in names if usually_holds_secrets(path := os.path.join(folder, name))]


@cache
def _clues() -> re.Pattern[str]:
    return re.compile("|".join(_CLUES.split()))


def _folder_matters(name: str) -> bool:
    """Return whether a folder can make its files secret, as with `.kube/config`."""
    return name.startswith(".") or name in ("secrets", "gh")


def _is_named(path: str, pattern: str) -> bool:
    """Match the last three names of a path. Those further up say nothing about the file."""
    tail = "/".join(path.lower().rsplit("/", 3)[-3:])
    return _ending(pattern).search(f"/{tail}") is not None


@cache
def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"/(?:{pattern})\Z", re.VERBOSE)


def secrets_in_environ(environ: Mapping[str, str]) -> list[Secret]:
    """Return the values whose names say that they are secret, and the passwords inside others."""
    found: list[Secret] = []
    for name, value in environ.items():
        # Stricter than for a file: any other `…_KEY` may belong to a user's own provider.
        kind = kind_of_name(name)
        kind = NameKind.SECRET if kind is NameKind.KEY and not names_a_data_key(name) else kind
        found += _passwords_in_urls(name, value)
        for password in re.findall(r"(?i)(?:^|[?&; ])(?:password|pwd)=([^&; ]+)", value):
            if not is_harmless(password):
                spellings = dict.fromkeys([password, unquote(password)])
                found += (named_secret(name, spelling) for spelling in spellings)
        if _is_secret(kind, value.strip(), FileKind.SETTINGS):
            found.append(named_secret(name, value.strip()))
    return found


def secrets_in_file(path: str, data: bytes) -> list[Secret]:
    """Return the secrets in a file. Its path decides how readily a value is taken for one."""
    kind, has_key = kind_of_file(path), b"PRIVATE KEY" in data
    if kind is FileKind.OTHER and not has_key:
        return []
    found: list[Secret] = []
    for text in _readings(path, data):
        if has_key:
            found += (
                secret for *_, secret in Redactor().find(text) if secret.name == "private-key"
            )
        if kind is not FileKind.OTHER:
            found += _secrets_in_text(path, kind, text)
    by_value: dict[str, Secret] = {}
    for secret in found:
        by_value.setdefault(secret.value, secret)
    return list(by_value.values())


def _readings(path: str, data: bytes) -> list[str]:
    """Return the file's text in each form in which the model could see it."""
    # `read` detects the encoding, a command's output is UTF-8, and the sandbox's own search falls
    # back on cp1252.
    output = data.decode("utf-8-sig", "replace")
    others = [output, data.decode("cp1252", "replace")] if "\ufffd" in output else [output]
    others = [re.sub(r"\r\n?", "\n", text) for text in others if "\0" not in text]
    # Every launch in a repository reads this file, and the detector takes 30 MB. Git allows it no
    # wide encoding, and its secrets are in URLs and headers, which every other one reads alike.
    if f"/{path}".endswith("/.git/config"):
        return others
    return list(dict.fromkeys([decode(data), *others]))


def _secrets_in_text(path: str, kind: FileKind, text: str) -> Iterator[Secret]:
    """Yield the secrets in one reading of a file, apart from private keys."""
    is_code = re.search(rf"{_CODE}\Z", path) is not None
    secrets: list[Secret] = []
    ordinary: set[str] = set()
    for found in assignments(text, only_quoted=is_code):
        name, value, name_kind = found.name, found.value, kind_of_name(found.name)
        # Code passes the names of secrets around too, as in `token = "access_token"`.
        is_doubtful = found.in_prose or (is_code and kind_of_name(value) is not NameKind.NEUTRAL)
        is_doubtful |= kind is FileKind.SETTINGS and is_about_a_secret(value)
        secrets += _passwords_in_urls(name, value)
        if _is_secret(name_kind, value, FileKind.DATA if is_doubtful else kind):
            # `cat` prints it as it is written, and a program with its escapes resolved.
            resolved = re.sub(r"""\\([\\"'$])""", r"\1", value.replace("\\n", "\n"))
            secrets += named_secret(name, value), named_secret(name, resolved)
        elif name_kind is NameKind.PUBLIC:
            ordinary.add(value)
        elif kind is FileKind.CREDENTIALS and not is_doubtful:
            secrets += _random_parts(name, value)
    stem = PurePosixPath(path).name.lstrip(".")
    secrets += _passwords_in_urls(stem, text)
    secrets += _in_kubernetes_secrets(text)
    if kind is FileKind.CREDENTIALS:
        secrets += _unnamed(stem, text)
    for secret in secrets:  # a password that is also the user's name is an ordinary word elsewhere
        is_ordinary = secret.value in ordinary and not is_random(secret.value)
        yield replace(secret, reach=Reach.IN_PLACE) if is_ordinary else secret


def _is_secret(name: NameKind, value: str, file: FileKind) -> bool:
    """Return whether an assignment's value is a secret, given the kinds of its name and file."""
    is_pem = "-----" in value  # whose lines are found one by one, if it is a key
    if name in (NameKind.PUBLIC, NameKind.NEUTRAL) or is_harmless(value) or is_pem:
        return False
    if file is FileKind.DATA:
        return name is NameKind.SECRET and is_like_a_password(value)
    # In a file of credentials, PASSWORD_DB may well hold one.
    may_be_password = name is NameKind.RELATED and file is FileKind.CREDENTIALS and is_mixed(value)
    if name is NameKind.KEY or may_be_password:
        return is_like_a_password(value) and not is_identifier(value)
    return name is NameKind.SECRET or (" " not in value and is_random(value))


# The login of a URL, or of a Go program's `user:password@tcp(host)`. People rarely escape these.
_LOGIN = r"""(?:://|^)([^\s/:@"']{0,128}):(?!//|\d+/)([^\s"']{1,512})@([^\s"'@]*)"""


def _passwords_in_urls(name: str, text: str) -> Iterator[Secret]:
    for piece in re.split(r",(?=\w+://)", text) if "@" in text else ():
        for login in re.finditer(_LOGIN, piece):
            user, password, rest = login.groups()
            if is_harmless(password) or not ("://" in login[0] or "(" in rest):
                continue
            for value in dict.fromkeys([password, unquote(password)]):
                secret = named_secret(name, value)
                is_ordinary = value in (user, *re.split(r"[/:?]", rest))
                yield replace(secret, reach=Reach.IN_PLACE) if is_ordinary else secret


def _in_kubernetes_secrets(text: str) -> Iterator[Secret]:
    """Yield the data of each manifest of a Secret, both in base64 and decoded."""
    for manifest in text.split("\n---") if "kind: Secret" in text else ():
        data = re.search(r"(?m)^data:\n((?:[ \t].*\n?)+)", manifest)
        if not (data and re.search(r"(?m)^kind: Secret$", manifest)):
            continue
        for found in assignments(data[1]):
            with contextlib.suppress(ValueError):
                value = base64.b64decode(found.value, validate=True).decode().strip()
                is_public = kind_of_name(found.name) is NameKind.PUBLIC and not is_mixed(value)
                if not (is_public or is_harmless(value)):
                    yield named_secret(found.name, found.value)
                    if is_like_a_password(value):
                        yield named_secret(found.name, value)


def _random_parts(name: str, value: str) -> Iterator[Secret]:
    """Yield the value if it looks random. Of a URL or a phrase, yield only the random parts."""
    if "://" in value:
        words = re.findall(r"[\w-]{16,}", re.sub(r"(://(?:[^/@]*@)?)[^/?]*", r"\1", value))
    else:
        words = [word for word in value.split() if len(word) >= 16 and not is_harmless(word)]
    if "-----" not in value:
        yield from (named_secret(name, word) for word in words if is_random(word))


def _unnamed(name: str, text: str) -> Iterator[Secret]:
    """Yield the secrets of a file of credentials that no assignment holds."""
    if "-----BEGIN" in text:  # the other lines may be those of a certificate
        return
    if name == "pgpass":
        values = re.findall(r"(?m)^(?:[^:#\n]*:){4}(.+)", text)
    elif re.fullmatch(r"\s*[^\s=:#\[{]+=*\s*", text) and "env" not in name:
        values = [text.strip()]
    else:
        lone_words = re.findall(
            r"(?<![^\s,#])[\w+/-]{20,}=*(?![^\s,])", re.sub(r"(?m)[=:].+", "", text)
        )
        values = list(filter(is_random, lone_words))
    yield from (named_secret(name, value) for value in values if not is_harmless(value))
