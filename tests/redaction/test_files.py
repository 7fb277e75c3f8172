"""What is learned from files in the forms that people write, and where it is then hidden."""

import base64
import re
import subprocess

import pytest

from redea.redaction.finding import secrets_in_file, usually_holds_secrets
from redea.redaction.marks import MARK
from redea.redaction.redactor import Redactor
from redea.redaction.shapes import named_secret
from tests.redaction.samples import key_lines, noise, private_key

PASSWORD = "Tulip-1987x"


def taught(path, text):
    redactor = Redactor()
    redactor.add(secrets_in_file(path, text.encode()), in_parts=True)
    return redactor


@pytest.mark.parametrize(
    ("path", "text"),
    [
        *(
            (".env", line)
            for line in [
                "# PAY_SECRET=§",
                "#PAY_SECRET = '§'  # the old one",
                "A=1 # the old password: §",
                "set PAY_SECRET=§",
                'set "PAY_SECRET=§"',
                "declare -x PAY_SECRET=§",
                "export A=1 PAY_SECRET=§",
                "export PAY_SECRET=§; export B=2",
                "export PAY_SECRET=§ && export B=2",
                "setenv PAY_SECRET §",
                "set -gx PAY_SECRET §",
                '$env:PAY_SECRET = "§"',
                'DIR="C:\\data\\"\nPAY_SECRET=§\nB="x"',
                'A="open\nPAY_SECRET=§',
                'PAY_SECRET="§\nB="x"',
                "PAY_SECRET: §",
                "PAY_SECRET=`§`",
                "PAY_SECRET=${PAY:-x} DB_PASSWORD_2=§",
                "DATABASE_URL=postgres://app:§@db/app",
                "REDIS_URL=redis://:§@cache:6379/0",
                "DSN=app:§@tcp(db:3306)/app",
                'CONNECTION="Server=db;User Id=sa;Password=§;Encrypt=true"',
                "CONNECTION=Server=db;Pwd=§;Encrypt=true",
                "PG=host=db user=app password=§ sslmode=require",
                "JDBC=jdbc:mysql://db/app?user=app&password=§&ssl=true",
                'ACCOUNT={"client_secret": "§", "type": "web"}',
            ]
        ),
        ("credentials.json", '{"user":"me","password":"§"}'),
        (".env copy", "db_password=§"),
        (".env", "SENHA_BANCO=§"),
        (".npmrc", "//registry.npmjs.org/:_authToken=§"),
        (".pypirc", "[pypi]\nusername = __token__\npassword = §"),
        (".netrc", "machine example.org login me password §"),
        (".netrc", "machine example.org\n  login me\n  password §\n"),
        (".aws/credentials", "[default]\naws_secret_access_key = §"),
        (".dev.vars", "API_TOKEN=§"),
        (".streamlit/secrets.toml", '[db]\npassword = "§"'),
        ("secrets.yaml", "wifi_password: §  # the attic"),
        ("secrets.yaml", "db:\n  password: >-\n    §\n"),
        ("terraform.tfvars", 'db_password = "§"'),
        ("config/master.key", "§\n"),
        ("secrets/db_password", "§"),
        (".pgpass", "db:5432:app:me:§"),
        (".git-credentials", "https://me:§@example.org"),
        (".git/config", "[github]\n\ttoken = §"),
        ("compose.yaml", '    environment:\n      - "DB_PASSWORD=§"'),
        ("compose.yaml", "      DB_PASSWORD: ${DB_PASSWORD:-§}"),
        ("deploy.yaml", "- name: DB_PASSWORD\n  value: §"),
        ("settings.xml", "<server><password>§</password></server>"),
        ("nuget.config", '<add key="ClearTextPassword" value="§" />'),
        ("wp-config.php", "define( 'DB_PASSWORD', '§' );"),
        ("local_settings.py", "DATABASES = {'default': {'PASSWORD': '§'}}"),
        ("application-prod.properties", "spring.datasource.password=§"),
    ],
)
def test_a_password_is_hidden_in_its_file_and_when_printed_alone(path, text):
    text = text.replace("§", PASSWORD)
    redactor = taught(path, text)
    before, _, after = text.partition(PASSWORD)
    shown = redactor.text(text)
    assert shown.startswith(f"{before}[redacted:") and shown.endswith(f"]{after}")
    assert redactor.text(f"got {PASSWORD}.").startswith("got [redacted:")
    assert usually_holds_secrets(f"/work/{path}") or path == "deploy.yaml"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (".env", "SESSION_COOKIE_SAMESITE=strict\nAUTH_DRIVER=database\nPASSWORD_HASHER=argon2id"),
        (".env", "TOKEN_LIFETIME=3600000\nSSH_KEY=~/.ssh/id_ed25519\nTLS_KEY=certs/server.key"),
        (".env", "API_KEY=${OTHER_KEY}\nJWT_SECRET=<your secret>\nTOKEN=your-token-here"),
        (".env", "# Password: at least eight letters\n# The token: required"),
        (".env", f"CLIENT_ID={noise(24)}\nGIT_SHA={noise(40)}\nSTRIPE_PUBLIC_KEY={noise(30)}"),
        (".env", f"TOKEN_URL=https://{noise(20).lower()}.example.org/oauth/token"),
        (".env.example", "DB_PASSWORD=example123"),
        ("compose.yaml", "x-credentials: &db-credentials\nPASSWORD: ${PASSWORD:?Variable unset}"),
        ("package.json", '{"js-tokens": "^4.0.0", "get-token": "node scripts/token.js"}'),
        ("config.yml", "secret: '%env(APP_SECRET)%'\ntoken: '%kernel.secret%'"),
        ("config.yml", "token: access_token\npassword: Password must be 8 characters"),
        ("settings_spec.rb", 'password: "original"'),
        ("locales/de/auth.json", '{"password": "Passwort (min. 8)"}'),
        ("credentials.ts", 'const token = "access_token"; let secret = loadSecret2();'),
        ("main.py", 'password = "testpass123"\ntoken = parseUTF8Base64Token(data)'),
        ("cert.pem", "-----BEGIN CERTIFICATE-----\n" + "\n".join(key_lines())),
    ],
)
def test_what_is_no_secret_stays(path, text):
    assert taught(path, text).text(text) == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "DATABASE_URL=postgres://shop12:shop12@localhost/shop12",
            "shop12:[redacted:DATABASE_URL]@",
        ),
        ("DB_USER=shop12\nDB_PASSWORD=shop12", "DB_PASSWORD=[redacted:DB_PASSWORD]"),
        ("DB_PASSWORD=import", "DB_PASSWORD=[redacted:DB_PASSWORD]"),
    ],
)
def test_a_password_that_is_an_ordinary_word_is_hidden_only_in_its_place(text, shown):
    redactor, ordinary = taught(".env", text), "import shop12\nls shop12/\nshop12"
    assert shown in redactor.text(text) and redactor.text(text).count("[redacted") == 1
    assert redactor.text(ordinary) == ordinary


def test_a_longer_word_or_a_path_is_never_rewritten():
    redactor = taught(".env", "DB_PASSWORD=app2024")
    ordinary = "webapp2024 app2024_old my-app2024 src/app2024 app2024/main.py app2024.py"
    assert redactor.text(ordinary) == ordinary
    assert "app2024" not in redactor.text('app2024, "a\\napp2024" \x1b[1mapp2024 mysql -papp2024')


@pytest.mark.parametrize("cut", [slice(0, 20), slice(7, 33), slice(-17, None)])
def test_a_piece_of_a_key_or_a_token_is_hidden(cut):
    line, token = key_lines()[4], noise(48)
    assert line[cut] not in taught("deploy", private_key(key_lines())).text(f"x {line[cut]} y")
    assert token[cut] not in taught(".env", f"TOKEN={token}").text(f"x {token[cut]} y")


def test_no_piece_is_hidden_of_a_secret_that_could_be_guessed_piece_by_piece():
    redactor = Redactor(secrets_in_file(".env", f"TOKEN={noise(48)}".encode()))
    assert redactor.text(noise(48)[:30]) == noise(48)[:30]


@pytest.mark.parametrize(
    "frame",
    [
        "origin\thttps://me:{}@example.org/a.git (fetch)",
        "origin\thttps://{}@example.org/a.git (fetch)",
        "http.extraheader=AUTHORIZATION: basic {}",
        "curl -H 'Authorization: Bearer {}' example.org",
        '+    client_secret = "{}"',
        '{{"apiKey": "{}"}}',
        "https://example.org/hook?access_token={}&page=2",
        "SendGrid says SG.{}." + noise(41) + " is wrong",
    ],
)
def test_a_secret_in_no_known_file_is_recognised_by_its_place(frame):
    value = base64.b64encode(noise(18).encode()).decode()
    assert value not in Redactor().text(frame.format(value))


def test_the_end_of_an_unknown_key_is_hidden():
    lines = key_lines(size=1160)
    shown = Redactor().text("\n".join(private_key(lines).splitlines()[-4:]))
    assert not any(line in shown for line in lines)


@pytest.mark.parametrize(
    "frame",
    [
        "export PGPASSWORD={}",
        "+DB_PASSWORD={}\n",
        'The user ran `echo "DB_PASSWORD={}" >> .env`',
        "DB_PASSWORD ?= {}",
        "env:{{DB_PASSWORD:'{}'}}",
        "curl -s -u bob:{} example.org",
        "sshpass -p {} ssh db",
        "command: redis-server --requirepass {}",
        "mysqladmin ping -uroot -p{}",
        "JDBC=jdbc:oracle:thin:scott/{}@db:1521/x",
    ],
)
@pytest.mark.parametrize("password", ["Sommer2031!", "t1gerOra99", "p@ssw0rd-x"])
def test_a_chosen_password_in_no_known_file_is_recognised_by_its_place(frame, password):
    text, stream = frame.format(password), Redactor().stream()
    shown = Redactor().text(text)
    assert re.fullmatch(re.escape(frame.format("§")).replace("§", MARK), shown)
    assert b"".join([*(stream.feed(x.encode()) for x in text), stream.flush()]).decode() == shown


@pytest.mark.parametrize(
    "text",
    [
        "DB_PASSWORD=$SECOND_PASSWORD2 API_TOKEN=${TOKEN_V2} DB_PASSWORD = settings.PASSWORD_2",
        'TEST_PASSWORD = "testpass123"; END_TOKEN = "<|im_end2|>"; ERROR_BAD_TOKEN = 0x8000abcd',
        "mkdir -p build/x86_64-linux2; docker run -u 1000:1000 -p8080:80abc; mysql -p shop2024",
        "NMTOKEN = ed5.NMTOKEN_RE; sed 's/^DB_PASSWORD=.*/DB_PASSWORD=postgres/'",
        "curl -u $USER:$PASSWORD_2 example.org; login --password --verbose2",
    ],
)
def test_code_and_commands_without_a_password_stay(text):
    assert Redactor().text(text) == text


def test_a_password_is_hidden_as_python_and_a_shell_escape_it():
    password = "it's\\\"$ecret 1987"
    redactor = Redactor([named_secret("DB_PASSWORD", password)])
    quoted = subprocess.check_output(["bash", "-c", 'printf %q "$0"', password], text=True)
    assert "ecret" not in redactor.text(f"{password!r} {quoted}")


def test_the_data_of_a_kubernetes_secret_is_hidden_encoded_and_decoded():
    user, password = (base64.b64encode(x.encode()).decode() for x in ("shop2024", PASSWORD))
    text = f"kind: Secret\ndata:\n  user: {user}\n  db: {password}\n"
    shown = taught("k8s/db.yaml", text).text(f"{text}{PASSWORD}")
    assert user in shown and password not in shown and PASSWORD not in shown
