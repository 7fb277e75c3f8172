import json
import random
from urllib.parse import quote

import pytest

from redea.files import decode
from redea.redaction.finding import secrets_in_environ, secrets_in_file
from redea.redaction.redactor import Redactor
from tests.redaction.samples import TOKENS, key_lines, named, noise, private_key


def in_dotenv(data):
    return {secret.name: secret.value for secret in secrets_in_file(".env", data)}


def in_environ(environ):
    return {secret.name: secret.value for secret in secrets_in_environ(environ)}


PASSWORD = 'pä55/"word' + noise(6)


def streamed(redactor, data, sizes):
    stream, out, at = redactor.stream(), [], 0
    while at < len(data):
        size = next(sizes)
        out.append(stream.feed(data[at : at + size]))
        at += size
    return b"".join([*out, stream.flush()])


@pytest.mark.parametrize("prefix", TOKENS)
@pytest.mark.parametrize("frame", ["{}", "x={};", '"a\\n{}"', "\x1b[32m{}\x1b[0m", "-{}\r\n"])
def test_tokens_are_known_by_their_shape(prefix, frame):
    redactor = Redactor()
    text = redactor.text(frame.format(prefix + TOKENS[prefix]))
    before, after = frame.split("{}")
    assert text.startswith(before + prefix + "[redacted:") and text.endswith("]" + after)
    assert TOKENS[prefix][-12:] not in text
    assert redactor.text(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "task-0123456789abcdef0123456789abcdef risk-or-reward-is-the-question-here",
        "npm_config_user_agent hf_hub_download_with_a_long_name pypi-publish-workflow-release",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
        'HEADER = "-----BEGIN PRIVATE' + ' KEY-----"\nFOOTER = "-----END PRIVATE KEY-----"\n',
        "-----BEGIN CERTIFICATE-----\n" + "\n".join(key_lines()) + "\n-----END CERTIFICATE-----",
        "a lone surrogate \ud800 and 😀",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor(named(TINY="a", EMPTY="")).text(text) == text


def test_a_value_is_hidden_in_its_usual_spellings():
    redactor = Redactor(named(DB_PASSWORD=PASSWORD))
    assert redactor.text(f"é {PASSWORD} é") == "é [redacted:DB_PASSWORD] é"
    assert redactor.text(quote(PASSWORD, safe="")).startswith("[redacted:DB_PASSWORD#")
    assert noise(6) not in redactor.text(json.dumps(PASSWORD, ensure_ascii=False))


def test_overlapping_values_are_both_hidden():
    redactor = Redactor(named(A=noise(30)[:20], B=noise(30)[10:]))
    assert redactor.text(f"<{noise(30)}>") == "<[redacted:A][redacted:B]>"


@pytest.mark.parametrize(
    "spell",
    [
        lambda key: key,
        lambda key: key.replace("\n", "\r\n"),
        lambda key: json.dumps({"private_key": key}),
        lambda key: "".join(f"keys/id:{n}:{line}\n" for n, line in enumerate(key.split("\n"))),
        lambda key: "".join(f'    "{line}\\n" +\n' for line in key.split("\n")),
    ],
)
@pytest.mark.parametrize("size", [1190, 1160, 1153])
def test_a_private_key_goes_line_by_line(spell, size):
    lines = key_lines(size=size)
    text = spell(private_key(lines)) + "and then"
    redacted = Redactor().text(text)
    assert not any(line in redacted for line in lines)
    assert redacted.count("[redacted:private-key:") == len(lines)
    assert redacted.count("\n") == text.count("\n")
    assert redacted.endswith("and then")


def test_a_key_that_is_cut_short_does_not_swallow_what_follows():
    head = "".join(private_key(key_lines()).splitlines(keepends=True)[:3])
    rest = "word " * 100 + noise(64)
    redacted = Redactor().text(head + rest)
    assert redacted.count("[redacted:") == 2 and redacted.endswith(rest)


@pytest.mark.parametrize("prompt", ["Password: ", "Go on? [y/N]", ">>>", "wait...", "tasks", "-"])
def test_a_prompt_gets_through_at_once(prompt):
    assert Redactor(named(A=PASSWORD)).stream().feed(prompt.encode()) == prompt.encode()


def test_a_secret_that_is_added_reaches_open_streams():
    redactor = Redactor()
    stream = redactor.stream()
    redactor.add(named(LATE="late-secret"))
    assert stream.feed(b"a late-se") == b"a "
    assert stream.feed(b"cret b") == b"[redacted:LATE] b"


@pytest.mark.parametrize(
    "unit", [b"sk-", b"hf_a", b"aaaa", b".ey" + b"J", private_key([]).encode()]
)
def test_hostile_output_is_not_piled_up(unit):
    stream = Redactor(named(A="aaaaaaaa")).stream()
    for _ in range(20):
        stream.feed(unit * (5000 // len(unit)))
    assert len(stream.flush()) < 10_000


@pytest.mark.parametrize("seed", [*range(100), 713, 719, 835])
def test_chunk_boundaries_change_nothing(seed):
    rng = random.Random(seed)
    redactor = Redactor(named(A=PASSWORD, B="abababab", C="sk-" + "ant-" + noise(30)))
    key = private_key(key_lines(size=rng.randrange(30, 200)))
    parts = [*(a + b for a, b in TOKENS.items()), PASSWORD, "abababab", "sk-" + "ant-" + noise(30)]
    parts += [key, key, json.dumps(key), " ", "\n", "ab", "ta", "x" * 300, "word " * 60]
    parts += [f"api_key = '{noise(24)}'", "://me:hunter22@host", f"Bearer {noise(24, 1)}"]
    chosen = rng.choices(parts, k=12)
    text = "".join(p if rng.random() < 0.7 else p[: rng.randrange(len(p))] for p in chosen)
    for most in (1, 7, 300):
        sizes = iter(lambda most=most: rng.randint(1, most), None)
        assert streamed(redactor, text.encode(), sizes).decode() == redactor.text(text)


def test_an_environment_gives_only_its_secrets():
    secret = {
        "ANTHROPIC_API_KEY": noise(40),
        "AWS_SECRET_ACCESS_KEY": "/" + noise(39),
        "PGPASSWORD": "hunter2",
        "npm_config_authToken": noise(12),
    }
    harmless = {
        "PWD": "/home/someone/project",
        "SSH_AUTH_SOCK": "/run/user/1000/agent",
        "GITHUB_SHA": noise(40),
        "GIT_AUTHOR_NAME": "Someone Else",
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "100000",
        "OLLAMA_API_KEY": "ollama",
        "KEYBOARD": "dvorak",
    }
    url = {"DATABASE_URL": "postgres://app:" + "s3cr3t-pw" + "@db/app"}
    assert in_environ(secret | harmless | url) == secret | {"DATABASE_URL": "s3cr3t-pw"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_dotenv_gives_only_its_secrets(encoding, newline):
    text = f"""API_KEY={noise(20)}  # a comment
        DEBUG=true
        PORT=3000
        HOST=localhost
        NODE_ENV=production
        MODEL=claude-sonnet-4-5-20250929
        POSTGRES_PASSWORD=postgres
        SECRET_KEY=changeme
        OTHER_KEY=your-api-key-here
        BASE_URL=https://example.org/api/v1
        export DB_PASSWORD = "two words#1"
        MYSTERY='{noise(24)}'
        HOOK=https://example.org/hooks/{noise(25)}
        API_KEY={noise(21)}
        """
    found = secrets_in_file(".env", text.replace("\n", newline).encode(encoding))
    assert [secret.value for secret in found] == [
        noise(20),
        "two words#1",
        noise(24),
        noise(25),
        noise(21),
    ]


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "três"), ("cp1251", "пароль")])
def test_a_dotenv_in_a_legacy_encoding_is_hidden_however_it_is_decoded(encoding, word):
    data = f"DB_PASSWORD=senha-{word}\n".encode(encoding)
    redactor = Redactor(secrets_in_file(".env", data))
    shown = decode(data) + data.decode("cp1252") + data.decode(errors="replace")
    assert "senha" not in redactor.text(shown)


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("CACHE_KEY", "user_id", False),
        ("SORT_KEY", "createdAt", False),
        ("STORAGE_KEY", "settings", False),
        ("REACT_STORAGE_KEY", "my-app:theme.v2", False),
        ("STORAGE_KEY", "qXzTrBnmKwPd", True),
        ("CACHE_KEY", "9f8a7c6b5d4e", True),
        ("API_KEY", "open_sesame", True),
        ("SECRET_KEY", "open_sesame", True),
        ("ENCRYPTION_KEY", "open_sesame", True),
        ("TOKEN_CACHE_KEY", "open_sesame", True),
    ],
)
def test_a_plain_identifier_under_a_bare_key_is_no_secret(name, value, secret):
    expected = {name: value} if secret else {}
    assert in_dotenv(f"{name}={value}".encode()) == expected
    assert in_environ({name: value}) == expected


def test_a_variable_that_may_be_a_providers_stays_secret():
    assert in_dotenv(b"THEME_KEY=dark_mode") == {}
    assert in_environ({"ACME_KEY": "open_sesame"}) == {"ACME_KEY": "open_sesame"}
