"""Turn a folder of safetensors into a GGUF file, holding one tensor in memory at a time."""

from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Precision
from msgspec import Struct
from numpy.typing import NDArray

from redea.errors import UsageError
from redea.inference.local.cache import entry, make_once, require_space
from redea.inference.local.layout import ARCHITECTURES, FILES, Layout, read_layout, unsupported
from redea.inference.local.source import Report
from redea.inference.local.tensors import Tensor, tensors_in

VERSION = 1  # raise it when the same input should give other bytes
QUANTISATIONS = ("Q8_0", "Q4_0", "F16")


class _Planned(Struct, frozen=True):
    tensor: Tensor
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
    """The folder's model as a GGUF file, made anew whenever its files change."""
    layout = read_layout(folder)
    if missing := [name for name in layout.weights if not (folder / name).is_file()]:
        raise UsageError(f"{folder} lacks {', '.join(missing)}. Fetch the whole model.")
    files = [folder / name for name in (*FILES, *layout.weights) if (folder / name).exists()]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    target = entry(cache, f"{label}-{precision.name}", (VERSION, stamps), ".gguf")
    return make_once(target, lambda draft: _write(folder, layout, precision, draft, report), report)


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


def _plan(folder: Path, layout: Layout, wanted: Precision) -> list[_Planned]:
    config = layout.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    plan = []
    for tensor in [each for file in layout.weights for each in tensors_in(folder / file)]:
        if tensor.name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these itself
            continue
        name = names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise unsupported(f"it has an unexpected tensor, {tensor.name}")
        plan.append(_Planned(tensor, name, _precision(tensor, wanted)))
    return plan


def _precision(tensor: Tensor, wanted: Precision) -> Precision:
    if len(tensor.shape) == 1:  # llama.cpp wants norms and biases whole
        return Precision.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Precision.F16 if tensor.shape[-1] % block else wanted


def _values(step: _Planned, layout: Layout) -> NDArray[np.float32]:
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
