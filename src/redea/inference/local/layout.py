"""What a model's small files say about it, checked before its weights are fetched."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from gguf import MODEL_ARCH, TokenType
from msgspec import Struct

from redea.errors import UsageError

T = TypeVar("T")

FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
ARCHITECTURES = {"llama": MODEL_ARCH.LLAMA, "qwen2": MODEL_ARCH.QWEN2, "qwen3": MODEL_ARCH.QWEN3}

# llama.cpp does not read a tokeniser's splitting rules. It wants the name of one that it knows.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}


class Config(Struct):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # newer files keep the last two here

    @property
    def rope(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta, **(self.rope_parameters or self.rope_scaling or {})}

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _Kind(Struct):
    model_type: str = "unnamed"


class _Added(Struct):
    id: int
    content: str
    special: bool = False


class _Pieces(Struct):
    type: str = "BPE"
    vocab: Any = None


class _Tokeniser(Struct):
    model: _Pieces
    added_tokens: tuple[_Added, ...] = ()
    pre_tokenizer: dict[str, Any] | None = None


class _Index(Struct):
    weight_map: dict[str, str]


class Layout(Struct, frozen=True):
    config: Config
    splitter: str
    tokens: list[tuple[str, TokenType]]
    weights: list[str]  # file names


def read_layout(folder: Path) -> Layout:
    kind = _read(folder / "config.json", _Kind).model_type
    if kind not in ARCHITECTURES:
        raise unsupported(f"its architecture is {kind}, not one of {', '.join(ARCHITECTURES)}")
    config = _read(folder / "config.json", Config)
    if config.rope.get("rope_type", config.rope.get("type", "default")) != "default":
        raise unsupported("it scales its rotary embeddings")
    tokeniser = _read(folder / "tokenizer.json", _Tokeniser)
    return Layout(config, _splitter(tokeniser), _tokens(tokeniser, config), _weights(folder))


def unsupported(reason: str) -> UsageError:
    return UsageError(
        f"This model cannot be converted from safetensors: {reason}. "
        "Name a GGUF build of it, such as local/ORG/REPO-GGUF."
    )


def _read(file: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=shape)
    except FileNotFoundError:
        raise unsupported(f"it has no {file.name}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise unsupported(f"{file} cannot be read ({error})") from None


def _splitter(tokeniser: _Tokeniser) -> str:
    rules = tokeniser.pre_tokenizer or {}
    steps = rules.get("pretokenizers", [rules])
    shape = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if tokeniser.model.type != "BPE" or shape not in _SPLITTERS:
        raise unsupported("its tokeniser is not that of SmolLM, Qwen, Llama 3 or GPT-2")
    return _SPLITTERS[shape]


def _tokens(tokeniser: _Tokeniser, config: Config) -> list[tuple[str, TokenType]]:
    known = {index: (text, TokenType.NORMAL) for text, index in tokeniser.model.vocab.items()}
    for added in tokeniser.added_tokens:
        kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        known[added.id] = (added.content, kind)
    # The embedding matrix is often padded beyond the last real token.
    return [known.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(config.vocab_size)]


def _weights(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return sorted(set(_read(index, _Index).weight_map.values()))
    return ["model.safetensors"]
