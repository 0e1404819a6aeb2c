"""Converting granite-4.0-350m from safetensors to a Q8_0 GGUF.

Despite its config's "hybrid" name, this model has only attention layers and no experts, so it
fits llama.cpp's plain "granite" architecture.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from turnkeep.util.jsonio import Json

Array = NDArray[np.float32]
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def _open_safetensors(path: Path) -> Callable[[str], Array]:
    """Return a function from tensor name to float32 array (numpy has no bfloat16)."""
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    index = json.loads(raw[8:start].tobytes())

    def read(name: str) -> Array:
        entry = index[f"model.{name}.weight"]
        assert entry["dtype"] == "BF16", entry
        first, last = entry["data_offsets"]
        bits = np.asarray(raw[start + first : start + last]).view("<u2").astype("<u4") << 16
        return np.asarray(bits.view("<f4").reshape(entry["shape"]), np.float32)

    return read


def _interleave(weight: Array, heads: int) -> Array:
    """Rotary pairs are (i, i + half) in the checkpoint and (2i, 2i + 1) in llama.cpp."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _tensors(read: Callable[[str], Array], config: Json) -> Iterator[tuple[str, Array]]:
    yield "token_embd", read("embed_tokens")  # Also the output layer.
    yield "output_norm", read("norm")
    for i in range(config["num_hidden_layers"]):
        src, dst = f"layers.{i}.", f"blk.{i}."
        q, k, v, o = (read(f"{src}self_attn.{x}_proj") for x in "qkvo")
        gate, up = np.split(read(src + "shared_mlp.input_linear"), 2)
        yield dst + "attn_norm", read(src + "input_layernorm")
        yield dst + "attn_q", _interleave(q, config["num_attention_heads"])
        yield dst + "attn_k", _interleave(k, config["num_key_value_heads"])
        yield dst + "attn_v", v
        yield dst + "attn_output", o
        yield dst + "ffn_norm", read(src + "post_attention_layernorm")
        yield dst + "ffn_gate", gate
        yield dst + "ffn_up", up
        yield dst + "ffn_down", read(src + "shared_mlp.output_linear")


def _add_tokenizer(out: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    spec = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    kind = gguf.TokenType
    vocab = {i: (text, kind.NORMAL) for text, i in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        control = token["content"].startswith("<|")  # <tool_call> must stay visible as text.
        vocab[token["id"]] = token["content"], kind.CONTROL if control else kind.USER_DEFINED
    texts, kinds = zip(*(vocab[i] for i in range(config["vocab_size"])), strict=True)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("dbrx")
    out.add_token_list(texts)
    out.add_token_types(kinds)
    out.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]]
    )
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template((folder / "chat_template.jinja").read_text("utf-8"))


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text("utf-8"))
    out = gguf.GGUFWriter(path, "granite")
    out.add_name("granite-4.0-350m")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    out.add_context_length(config["max_position_embeddings"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["shared_intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_attention_scale(config["attention_multiplier"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])
    _add_tokenizer(out, folder, config)
    for name, array in _tensors(_open_safetensors(folder / "model.safetensors"), config):
        if array.ndim == 2:
            out.add_tensor(f"{name}.weight", gguf.quantize(array, Q8_0), raw_dtype=Q8_0)
        else:
            out.add_tensor(f"{name}.weight", array)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
