"""Judges from its shape whether a name is a secret's, and whether a value can be one."""

import re
from enum import Enum, IntEnum
from functools import lru_cache
from itertools import pairwise

from msgspec import Struct

MIN_SECRET_LENGTH = 6
# A value of this length is not a part of another word by chance.
_LONG, _LONG_IF_MIXED = 16, 10


class Reach(IntEnum):
    """Where a value is hidden."""

    IN_PLACE = 1  # only where it stands as a secret: after `password=`, or in a URL
    WORD = 2  # also as a word by itself, but not inside a longer word or a path
    ANYWHERE = 3


class Secret(Struct, frozen=True):
    """A value to hide, and the name that its mark gets."""

    name: str
    value: str
    reach: Reach = Reach.ANYWHERE
    hashed: bool = False  # its mark has a hash, which would give a weak password away


def named_secret(name: str, value: str) -> Secret:
    """Return a secret that is hidden wherever its value cannot be an ordinary word."""
    is_word = re.fullmatch(r"[A-Z]?[a-z]{1,13}|[A-Z]{1,14}|\d{1,8}", value)
    is_long = len(value) >= (_LONG_IF_MIXED if is_mixed(value) else _LONG)
    if is_long or is_random(value) or re.search(r"[^\w .-]", value):
        reach = Reach.ANYWHERE
    elif is_word and not re.search(r"(?i)secret|passw", value):
        reach = Reach.IN_PLACE
    else:
        reach = Reach.WORD
    return Secret(name_for_mark(name), value, reach)


def name_for_mark(name: str) -> str:
    """Return a name that a mark can hold. A random one could itself be a secret."""
    return "secret" if is_random(name) else re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:64] or "secret"


# Names


class NameKind(Enum):
    """What a name says about its value. Each member's value gives examples."""

    SECRET = "DB_PASSWORD, apiKey"
    KEY = "WEATHER_KEY, SORT_KEY, BASIC_AUTH: a credential, or else a plain identifier"
    RELATED = "TOKEN_GITHUB, AUTH_DRIVER: it only mentions a secret"
    PUBLIC = "CLIENT_ID, TOKEN_FILE: it says that the value is something else"
    NEUTRAL = "DEBUG"


_SECRET_WORD = (
    r"[A-Z]*(?:SECRET|TOKEN|PASSWORD|PASSWD|PASSPHRASE)S?|PASS|PWD?|PSK|PAT|CREDENTIALS?|SALT"
    r"|PASSWORT|KENNWORT|SENHA|CONTRASENA|WACHTWOORD"
    r"|PEPPER|MNEMONIC|(?:API|ACCESS|APP|AUTH|MASTER|PRIVATE|SECRET)KEYS?|(?:DB|MASTER|REQUIRE|KEY|"
    r"STORE|ROOT|ADMIN|SMTP|SSH)(?:PASS|PWD?)"
)
_BEFORE_A_SECRET_KEY = (
    r"API|ACCESS|PRIVATE|PRIV|ENCRYPT(?:ION)?|DECRYPT(?:ION)?|ENC|CRYPTO?|CIPHER|AES|HMAC|JWT"
    r"|SIGN(?:ING)?|MASTER|ADMIN|ROOT|APP|APPLICATION|LICEN[CS]E|CLIENT|CONSUMER|SERVICE|ACCOUNT"
    r"|SUBSCRIPTION|DEPLOY|SSH|SHARED|WEBHOOK|SECURITY|AUTH|OPENAI|ANTHROPIC|AZURE|AWS|STRIPE"
)
# Last words that only tell one secret from another.
_VARIANT = (
    r"\d+|V\d|BASE|BASE64|B64|HEX|HASH|VALUE|OLD|NEW|PREVIOUS|DEV|TEST|STAGING|PROD(?:UCTION)?"
)
_LAST_WORD_OF_PUBLIC = (
    r"IDS?|SID|ARN|FILE(?:NAME)?|PATH|DIR|FOLDER|SOCK|HOST(?:NAME)?|DOMAIN|ADDRESS|NAME|USER(?:NAME)?"
    r"|EMAIL|BUCKET|REGION|PROJECT|TENANT|IMAGE|TAG|VERSION|SHA(?:256)?|COMMIT|CHECKSUM|FINGERPRINT"
    r"|CERT(?:IFICATE)?|MODEL|TYPE|MODE|METHOD|PROVIDER|DRIVER|BACKEND|CLASS|PREFIX|FIELD|ALGO(?:RITHM)?"
    r"|HASHERS?|SCHEME|FORMAT|PATTERN|REGEX|TTL|TIMEOUT|LIFETIME|EXPIRY|EXPIRATION|LIMIT|LENGTH|SIZE"
    r"|ALPHABET|CHARS(?:ET)?|INTEGRITY|DIGEST|DB|DATABASE|SCHEMA"
)
_NO_SECRET = r"(?:^|_)(?:PUBLIC|PUB|SITE|ANON)_?KEY|PUBLISHABLE|^GIT_CONFIG_KEY_"
_ABOUT_A_SECRET = (
    r"^(?:USE|ENABLE|DISABLE|IS|HAS|ALLOW|SHOW)_|(?:^|_)(?:EXISTING|MAX|MIN|PROXY_PASS)(?:_|$)"
)
_DATA_KEY = (
    r"(?:^|_)(?:CACHE|SORT|ORDER|GROUP|STORAGE|PARTITION|PRIMARY|FOREIGN|RANGE|SHARD|INDEX|LOOKUP"
    r"|ROUTING|ROW|ID)_KEYS?$"
)


@lru_cache(maxsize=4096)
def kind_of_name(name: str) -> NameKind:
    """Judge a name by its last word, which in English says what a thing is."""
    snake = _upper_snake(name)
    words = snake.split("_")
    while len(words) > 1 and re.fullmatch(_VARIANT, words[-1]):
        words.pop()
    *others, last = words
    if name in ("PWD", "OLDPWD"):  # the shell's, where `Pwd` is a connection string's
        return NameKind.PUBLIC
    if re.search(_NO_SECRET, snake) or re.fullmatch(_LAST_WORD_OF_PUBLIC, last):
        return NameKind.PUBLIC
    if re.search(_ABOUT_A_SECRET, snake):
        return NameKind.RELATED
    if re.fullmatch(_SECRET_WORD, last):
        return NameKind.SECRET
    mentions = any(re.fullmatch(_SECRET_WORD, word) for word in others)
    if last in ("AUTH", "AUTHORIZATION", "COOKIE"):
        return NameKind.KEY
    if last in ("KEY", "KEYS"):
        qualified = mentions or any(re.fullmatch(_BEFORE_A_SECRET_KEY, word) for word in others)
        return NameKind.SECRET if qualified else NameKind.KEY
    if mentions or {"AUTH", "AUTHORIZATION", "COOKIE", "KEY"}.intersection(words):
        return NameKind.RELATED
    return NameKind.NEUTRAL


def names_a_data_key(name: str) -> bool:
    """Return whether a name is like `SORT_KEY`, and so is surely no provider's."""
    return re.search(_DATA_KEY, _upper_snake(name)) is not None


def _upper_snake(name: str) -> str:
    between_words = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z]{2})(?=\d+$)|[._-]+"
    return re.sub(between_words, "_", name).upper().strip("_")


# Values


_PLACEHOLDER = r"""(?ix)
    (?:my|your|the|test|dev|dummy|fake|example|sample)? [-_ ]? (?:api)? [-_ ]?
    (?:key|token|secret|password|passwd|pass)
  | (?:your|insert|enter|replace|put|paste)[-_ ].* | .*[-_ ]here
  | (?:please[-_ ]?)? change [-_ ]? (?:me|this|it) (?:[-_ ]?please)? | not[-_ ]?(?:needed|set)
  | placeholder | redacted | example | default | testing | development | production | staging
  | localhost | postgres(?:ql)? | mariadb | mongodb | rabbitmq | minioadmin | elastic | ollama
  | docker | enabled | disabled | required | optional | undefined | inherit | string | bearer
  | (.)\1* | [\w-]{0,12}(?:x{6,}|\.{3}|\*{3,}) | pk_(?:test|live)_\w+
"""
_REFERENCE = r"""(?x)
    \$[{(].* | .*\$\{\w+\}.* | \$[A-Z_][A-Z_\d]* | \$[a-z_]+ | %[\w.:()-]+% | %\(.*  # variables
  | <.*> | .*\{\{.*\}\}.* | \#\{.*                                        # templates
  | \{[\s"'].* | \{\w+\} | \[.*\] | ![A-Za-z]+[ ].* | [&*][a-z_-]+        # JSON and YAML
  | (?:env|os|process|ENV|var|local|data)[.(\[].*                         # code
"""
_VERSION_OR_ADDRESS = r"[~^<>= v]*\d+(?:\.[\dx*]+)+(?:[-+:, ].*)?|(?:workspace|npm|catalog):.*"
_PATH = r"(?:~|\.{0,2}|[A-Za-z]:|[\w.-]+)(?:[/\\][\w.@ -]+)+/?|[\w.-]+\.(?:pem|key|p8|p12|json|txt)"
_WORD = r"(?:[a-z]{1,14}+|[A-Z][a-z]{1,13}+|[A-Z]{1,14}+(?![a-z]))"
_IDENTIFIER = rf"_{{0,2}}{_WORD}(?:[_.:,-]?{_WORD}){{0,5}}(?:[_.:-]?v?\d{{1,2}})?"


def is_harmless(value: str) -> bool:
    """Return whether a value is too short to hide, or is a placeholder, reference, path or URL."""
    if len(value) < MIN_SECRET_LENGTH or "[redacted" in value or re.match(r"[\w+.:-]+://", value):
        return True
    if re.fullmatch(_PATH, value):  # base64 has slashes too
        return "." in value or not is_random(value)
    return any(
        re.fullmatch(shape, value) for shape in (_PLACEHOLDER, _REFERENCE, _VERSION_OR_ADDRESS)
    )


def is_identifier(value: str) -> bool:
    """Return whether a value is like `created_at` or `my-app:theme.v2`."""
    return re.fullmatch(_IDENTIFIER, value) is not None and not is_random(value)


def is_about_a_secret(value: str) -> bool:
    """Return whether a value is a name like `access_token`, or a label like `Password is wrong`."""
    words = re.split(r"[ _-]", value.upper())
    if re.fullmatch(r"[a-z]+[_-][a-z]+", value):
        return kind_of_name(value) is not NameKind.NEUTRAL
    return value.count(" ") >= 2 and any(re.fullmatch(_SECRET_WORD, word) for word in words)


def is_mixed(value: str) -> bool:
    """Return whether a value has small letters, capitals and digits."""
    return all(re.search(kind, value) for kind in ("[a-z]", "[A-Z]", r"\d"))


def is_like_a_password(value: str) -> bool:
    """Return whether a value is one word that mixes letters with digits or symbols."""
    mixed = re.search(r"[A-Za-z].*[A-Za-z].*[A-Za-z]", value) and re.search(r"[\d!#$%&*@^]", value)
    return len(value.split()) == 1 and bool(mixed or is_random(value))


_VOWELS = frozenset("aeiouy")
# The pairs of consonants that are common in English words.
_CONSONANTS = """bl br ch ck cl cr ct dd dr ff fl fr ft gg gh gl gn gr ht ld ll ls lt mb mm mp nc nd
    nf ng nk nn ns nt ph pl pp pr pt rc rd rg rk rm rn rr rs rt rv sc sh sk sl sp ss st th tc tp tr
    ts tt wn wr xp xt"""
_CONSONANT_PAIRS = frozenset(_CONSONANTS.split())
_ABBREVIATIONS = (
    r"_*(?:[A-Z]{1,10}\d*(?:_+[A-Z]{0,10}\d*)++|[a-z]{1,10}\d*(?:[_./-]+[a-z]{0,10}\d*)++)"
)
_MIN_RANDOM_LENGTH = 12
_SAMPLE_LENGTH = 64


def is_random(value: str) -> bool:
    """Return whether a value looks generated: many of its neighbouring characters fit no word."""
    if len(value) < _MIN_RANDOM_LENGTH or re.fullmatch(_ABBREVIATIONS, value):
        return False
    pairs = [
        one + other
        for run in re.findall(r"[A-Za-z0-9]+", value[-_SAMPLE_LENGTH:])
        for one, other in pairwise(run)
        if not (one + other).isdigit()
    ]
    odd = sum(not _fits_a_word(pair) for pair in pairs)
    return odd >= max(6, 0.4 * len(pairs))


def _fits_a_word(pair: str) -> bool:
    if not pair.isalpha() or (pair[0].islower() and pair[1].isupper()):
        return False
    return not _VOWELS.isdisjoint(pair.lower()) or pair.lower() in _CONSONANT_PAIRS
