"""The settings that choose a model, and that add to or override what is known about it."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from redea.inference.profile import Effort, Price
from redea.settings.declare import Setting


def check_url(url: str | None) -> None:
    """Raise ValueError for a bad base URL. The message never quotes it: it may hold a secret."""
    if not url:
        return
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        sound = sound and not parts.netloc.endswith(":")
    except ValueError:
        sound = False
    if not sound or any(character.isspace() for character in url):
        raise ValueError("a base URL looks like https://host/v1 or http://127.0.0.1:8000/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError(
            "a base URL is recorded with the session, so it cannot hold a password or a query; "
            "put the key in the provider's variable"
        )


def _check_key_commands(commands: dict[str, str]) -> None:
    for variable, command in commands.items():
        if not variable.isidentifier() or not command.strip() or "\0" in command:
            raise ValueError('each entry looks like ANTHROPIC_API_KEY = "pass show anthropic"')


MODEL: Setting[str | None] = Setting(
    "model.name",
    str | None,
    None,
    "The model. By default, that of the first provider whose key is set, or else a local one.",
    flag="--model",
    metavar="PROVIDER/MODEL",
    env="REDEA_MODEL",
)
BASE_URL: Setting[str | None] = Setting(
    "model.base_url",
    str | None,
    None,
    "Another address for the model's provider: without /v1 for Anthropic, with it for OpenAI.",
    flag="--base-url",
    metavar="URL",
    check=check_url,
)
KEY_COMMANDS: Setting[dict[str, str]] = Setting(
    "model.key_commands",
    dict[str, str],
    {},
    "By a key's variable, a shell command that prints the key. A variable that is set comes first.",
    check=_check_key_commands,
    recorded=False,  # a command may hold a secret, and an imported session must not bring one
)
EFFORT: Setting[Effort | None] = Setting(
    "model.effort",
    Effort | None,
    None,
    "How hard the model reasons. A model that lacks the level gets the nearest that it has.",
    flag="--effort",
    metavar="LEVEL",
)
TOOL_PROTOCOL: Setting[Literal["native", "xml", "json"] | None] = Setting(
    "model.tool_protocol",
    Literal["native", "xml", "json"] | None,
    None,
    "How the model calls tools. By default, as the table of models says.",
)
SUMMARISER: Setting[str | None] = Setting(
    "context.summariser",
    str,
    None,
    "The PROVIDER/MODEL that writes summaries. By default a cheaper model of the same provider.",
)
SILENCE_TIMEOUT: Setting[float] = Setting(
    "model.silence_timeout",
    Annotated[float, Meta(gt=0, le=86_400)],
    300.0,
    "Seconds in which a reply does not grow, after which an attempt has failed.",
)
PRICE: Setting[Price | None] = Setting(
    "model.price",
    Price | None,
    None,
    "The chosen model's price in USD for a million tokens, such as "
    "{input = 3, output = 15, cache_read = 0.3, cache_write = 3.75}.",
)
PROVIDERS: Setting[dict[str, dict[str, Any]]] = Setting(
    "model.providers",
    dict[str, dict[str, Any]],
    {},
    "Further providers by name, or changes to the bundled ones.",
)
RULES: Setting[list[dict[str, Any]]] = Setting(
    "model.rules",
    list[dict[str, Any]],
    [],
    "Quirks by API, provider and model pattern. They outrank the bundled rules.",
)
