"""Converts a folder of safetensors into a GGUF file, holding one tensor in memory at a time.

`read_layout` needs only the model's small files, so a model that cannot be converted is refused
before its weights are downloaded.
"""

from math import prod
from pathlib import Path
from typing import Any, TypeVar

import gguf
import ml_dtypes  # noqa: F401 (importing it gives numpy the bfloat16 type)
import msgspec
import numpy as np
from gguf import MODEL_ARCH, TokenType
from gguf import GGMLQuantizationType as Precision
from msgspec import Struct
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from redea.errors import UsageError
from redea.inference.local.source import Report, cache_path, make_once, require_space

VERSION = 1  # raise it when the same input should give other bytes
QUANTISATIONS = ("Q8_0", "Q4_0", "F16")

T = TypeVar("T")

METADATA_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
ARCHITECTURES = {"llama": MODEL_ARCH.LLAMA, "qwen2": MODEL_ARCH.QWEN2, "qwen3": MODEL_ARCH.QWEN3}

# llama.cpp does not read a tokeniser's splitting rules. It wants the name of one that it knows.
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITTERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORD_PATTERN.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    (_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel"): "llama-bpe",
}

_CONVERTIBLE = {"F32", "F16", "BF16"}


class ModelConfig(Struct):
    """The fields of config.json that the conversion needs."""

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


class Layout(Struct, frozen=True):
    """What a model's small files say about it."""

    config: ModelConfig
    splitter: str  # llama.cpp's name for the tokeniser's splitting rules
    tokens: list[tuple[str, TokenType]]
    weights: list[str]  # file names


class _ModelType(Struct):
    model_type: str = "unnamed"


class _AddedToken(Struct):
    id: int
    content: str
    special: bool = False


class _TokeniserModel(Struct):
    type: str = "BPE"
    vocab: Any = None


class _Tokeniser(Struct):
    model: _TokeniserModel
    added_tokens: tuple[_AddedToken, ...] = ()
    pre_tokenizer: dict[str, Any] | None = None


class _ShardIndex(Struct):
    weight_map: dict[str, str]


class _Tensor(Struct, frozen=True):
    """A tensor in a safetensors file, which is read only when `load` is called."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path

    def load(self) -> NDArray[np.float32]:
        with safe_open(self.file, "numpy") as tensors:
            return np.asarray(tensors.get_tensor(self.name), np.float32)


class _PlannedTensor(Struct, frozen=True):
    """A tensor, with the name and the precision that it gets in the GGUF file."""

    tensor: _Tensor
    name: str
    precision: Precision

    @property
    def size(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.precision]
        return prod(self.tensor.shape) // block * block_bytes


def precision_of(quantisation: str | None) -> Precision:
    name = (quantisation or QUANTISATIONS[0]).upper()
    if name not in QUANTISATIONS:
        raise UsageError(
            f"Safetensors convert to {', '.join(QUANTISATIONS)}, not to {quantisation}. "
            "Choose one of those, or name a GGUF build of the model."
        )
    return Precision[name]


def converted(folder: Path, label: str, precision: Precision, cache: Path, report: Report) -> Path:
    """Return the folder's model as a GGUF file, which is made again whenever its files change."""
    layout = read_layout(folder)
    if missing := [name for name in layout.weights if not (folder / name).is_file()]:
        raise UsageError(f"{folder} lacks {', '.join(missing)}. Fetch the whole model.")
    files = [
        folder / name for name in (*METADATA_FILES, *layout.weights) if (folder / name).exists()
    ]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    target = cache_path(cache, f"{label}-{precision.name}", (VERSION, stamps), ".gguf")
    return make_once(target, lambda draft: _write(folder, layout, precision, draft, report), report)


def read_layout(folder: Path) -> Layout:
    """Read a model's small files. Raises UsageError if it cannot be converted."""
    kind = _read(folder / "config.json", _ModelType).model_type
    if kind not in ARCHITECTURES:
        raise _unsupported(f"its architecture is {kind}, not one of {', '.join(ARCHITECTURES)}")
    config = _read(folder / "config.json", ModelConfig)
    if config.rope.get("rope_type", config.rope.get("type", "default")) != "default":
        raise _unsupported("it scales its rotary embeddings")
    tokeniser = _read(folder / "tokenizer.json", _Tokeniser)
    return Layout(config, _splitter(tokeniser), _tokens(tokeniser, config), _weights(folder))


def _write(folder: Path, layout: Layout, wanted: Precision, out: Path, report: Report) -> None:
    plan = _plan(folder, layout, wanted)
    total = sum(step.size for step in plan)
    require_space(out.parent, total)
    writer = gguf.GGUFWriter(out, layout.config.model_type)
    _describe_network(writer, layout)
    _describe_vocabulary(writer, layout, folder)
    for step in plan:
        shape = step.tensor.shape
        writer.add_tensor_info(step.name, shape, np.dtype("f4"), step.size, step.precision)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    done = 0
    for step in plan:
        report(f"Converting the model to {wanted.name}: {100 * done // total}%")
        writer.write_tensor_data(gguf.quantize(_values(step, layout), step.precision))
        done += step.size
    writer.close()


def _plan(folder: Path, layout: Layout, wanted: Precision) -> list[_PlannedTensor]:
    config = layout.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    plan = []
    for tensor in [each for file in layout.weights for each in _tensors_in(folder / file)]:
        if tensor.name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these itself
            continue
        name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise _unsupported(f"it has an unexpected tensor, {tensor.name}")
        plan.append(_PlannedTensor(tensor, name, _precision(tensor, wanted)))
    return plan


def _precision(tensor: _Tensor, wanted: Precision) -> Precision:
    if len(tensor.shape) == 1:  # llama.cpp wants norms and biases at full precision
        return Precision.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Precision.F16 if tensor.shape[-1] % block else wanted


def _values(step: _PlannedTensor, layout: Layout) -> NDArray[np.float32]:
    values = step.tensor.load()
    if layout.config.model_type != "llama" or step.name.split(".")[-2] not in ("attn_q", "attn_k"):
        return values
    # For Llama, llama.cpp rotates neighbouring rows together, while the checkpoint pairs each row
    # in the first half of a head with one in the second.
    halves = values.reshape(-1, 2, layout.config.head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _describe_network(writer: gguf.GGUFWriter, layout: Layout) -> None:
    config = layout.config
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(float(config.rope["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _describe_vocabulary(writer: gguf.GGUFWriter, layout: Layout, folder: Path) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(layout.splitter)
    writer.add_token_list([text for text, _ in layout.tokens])
    writer.add_token_types([kind for _, kind in layout.tokens])
    special = gguf.SpecialVocab(folder, load_merges=True, n_vocab=len(layout.tokens))
    special.add_to_gguf(writer, quiet=True)


def _unsupported(reason: str) -> UsageError:
    return UsageError(
        f"This model cannot be converted from safetensors: {reason}. "
        "Name a GGUF build of it, such as local/ORG/REPO-GGUF."
    )


def _read(file: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_text("utf-8-sig"), type=shape)
    except FileNotFoundError:
        raise _unsupported(f"it has no {file.name}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _unsupported(f"{file} cannot be read ({error})") from None


def _splitter(tokeniser: _Tokeniser) -> str:
    rules = tokeniser.pre_tokenizer or {}
    steps = rules.get("pretokenizers", [rules])
    shape = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if tokeniser.model.type != "BPE" or shape not in _SPLITTERS:
        raise _unsupported("its tokeniser is not that of SmolLM, Qwen, Llama 3 or GPT-2")
    return _SPLITTERS[shape]


def _tokens(tokeniser: _Tokeniser, config: ModelConfig) -> list[tuple[str, TokenType]]:
    known = {index: (text, TokenType.NORMAL) for text, index in tokeniser.model.vocab.items()}
    for added in tokeniser.added_tokens:
        kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        known[added.id] = (added.content, kind)
    # The embedding matrix is often padded beyond the last real token.
    return [known.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(config.vocab_size)]


def _weights(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return sorted(set(_read(index, _ShardIndex).weight_map.values()))
    return ["model.safetensors"]


def _tensors_in(file: Path) -> list[_Tensor]:
    try:
        with safe_open(file, "numpy") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.offset_keys()}
            found = [
                _Tensor(n, tuple(s.get_shape()), s.get_dtype(), file) for n, s in slices.items()
            ]
    except SafetensorError:
        raise UsageError(
            f"{file} is cut short or is not a safetensors file. Fetch it again."
        ) from None
    if others := {tensor.dtype for tensor in found} - _CONVERTIBLE:
        raise UsageError(
            f"{file} holds {', '.join(sorted(others))} weights, and only F32, F16 and BF16 "
            "convert. Name a GGUF build of the model."
        )
    return found
