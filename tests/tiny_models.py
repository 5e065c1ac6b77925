"""Tiny models of every supported type, as Hugging Face saves them, with seeded random weights.

`python tests/tiny_models.py` needs PyTorch and transformers, and writes what they compute from
these models to `EXPECTED`.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

EXPECTED = Path(__file__).parent / "models" / "transformers_outputs.json"
D, INNER, POSITIONS = 16, 24, 40
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "good", "bad", "a", "the", "film", "meal", "was", "very"]
TOKENS = np.array([[0, 7, 8, 10, 11, 4, 2], [0, 5, 9, 2, -1, -1, -1]], np.int32)
PIXELS = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
MEAN, STDDEV = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]

_SIZES = {"hidden_size": D, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENDS = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_TEXT = _SIZES | _ENDS | {"intermediate_size": INNER, "max_position_embeddings": POSITIONS}
_DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
_ROBERTA = _TEXT | _DROPOUT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
_ROTARY = _TEXT | {"num_key_value_heads": 1, "rope_theta": 100.0, "rms_norm_eps": 1e-6}
_QWEN = _ROTARY | {"use_sliding_window": False, "sliding_window": None, "attention_dropout": 0.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_VISION = _SIZES | _DROPOUT | {"image_size": 8, "patch_size": 4, "num_channels": 3}
CONFIGS = {
    "bert": _TEXT | _DROPOUT | {"type_vocab_size": 2},
    "distilbert": _ENDS
    | {"dim": D, "hidden_dim": INNER, "n_layers": 1, "n_heads": 2, "dropout": 0.1}
    | {"max_position_embeddings": POSITIONS},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "gpt2": _ENDS
    | {"n_embd": D, "n_layer": 1, "n_head": 2, "n_positions": POSITIONS}
    | {"resid_pdrop": 0.1},
    "llama": _ROTARY | {"tie_word_embeddings": False, "rope_scaling": _LLAMA3},
    "qwen2": _QWEN | {"tie_word_embeddings": True},
    "qwen3": _QWEN | {"tie_word_embeddings": True, "head_dim": 8},
    "vit": _VISION | {"intermediate_size": INNER, "qkv_bias": True, "layer_norm_eps": 1e-12},
    "dinov2": _VISION
    | {"mlp_ratio": 2, "layerscale_value": 1.0, "use_swiglu_ffn": False, "drop_path_rate": 0.0},
}


def _layers(prefix, names, *shape, bias=0):
    """A weight of that shape under each name, and a bias as long as its axis `bias`."""
    weights = {f"{prefix}{name}.weight": shape for name in names.split()}
    biases = {f"{prefix}{name}.bias": (shape[bias or 0],) for name in names.split()}
    return weights | (biases if bias is not None else {})


def _shapes(kind):
    words = len(WORDS)
    if kind == "gpt2":
        return (
            {"wte.weight": (words, D), "wpe.weight": (POSITIONS, D)}
            | _layers("", "h.0.ln_1 h.0.ln_2 ln_f", D)
            | _layers("h.0.", "attn.c_attn", D, 3 * D, bias=1)
            | _layers("h.0.", "attn.c_proj", D, D)
            | _layers("h.0.", "mlp.c_fc", D, 4 * D, bias=1)
            | _layers("h.0.", "mlp.c_proj", 4 * D, D, bias=1)
        )
    if kind in ("llama", "qwen2", "qwen3"):
        block, bias = "layers.0.", 0 if kind == "qwen2" else None
        return (
            _layers("", "embed_tokens" + " lm_head" * (kind == "llama"), words, D, bias=None)
            | {"norm.weight": (D,), f"{block}self_attn.o_proj.weight": (D, D)}
            | _layers(block, "input_layernorm post_attention_layernorm", D, bias=None)
            | _layers(f"{block}self_attn.", "q_proj", D, D, bias=bias)
            | _layers(f"{block}self_attn.", "k_proj v_proj", D // 2, D, bias=bias)
            | _layers(f"{block}self_attn.", "q_norm k_norm" * (kind == "qwen3"), 8, bias=None)
            | _layers(f"{block}mlp.", "gate_proj up_proj", INNER, D, bias=None)
            | _layers(f"{block}mlp.", "down_proj", D, INNER, bias=None)
        )
    block = "encoder.layer.0."
    feedforward = _layers(block, "intermediate.dense", INNER, D)
    feedforward |= _layers(block, "output.dense", D, INNER)
    if kind in ("vit", "dinov2"):
        own = feedforward | _layers(block, "layernorm_before layernorm_after", D)
        if kind == "dinov2":
            own = _layers(block, "norm1 norm2", D) | _layers(block, "mlp.fc1", 2 * D, D)
            own |= _layers(block, "mlp.fc2", D, 2 * D) | {"embeddings.mask_token": (1, D)}
            own |= {f"{block}layer_scale{n}.lambda1": (D,) for n in (1, 2)}
        return (
            {"embeddings.cls_token": (1, 1, D), "embeddings.position_embeddings": (1, 5, D)}
            | _layers("", "embeddings.patch_embeddings.projection", D, 3, 4, 4)
            | _layers(f"{block}attention.attention.", "query key value", D, D)
            | _layers(block, "attention.output.dense", D, D)
            | _layers("", "layernorm", D)
            | own
        )
    shapes = _layers("embeddings.", "LayerNorm", D) | {
        "embeddings.word_embeddings.weight": (words, D),
        "embeddings.position_embeddings.weight": (POSITIONS, D),
    }
    if kind == "distilbert":
        block = "transformer.layer.0."
        return (
            shapes
            | _layers(f"{block}attention.", "q_lin k_lin v_lin out_lin", D, D)
            | _layers(block, "sa_layer_norm output_layer_norm", D)
            | _layers(block, "ffn.lin1", INNER, D)
            | _layers(block, "ffn.lin2", D, INNER)
        )
    return (
        shapes
        | {"embeddings.token_type_embeddings.weight": (CONFIGS[kind]["type_vocab_size"], D)}
        | _layers(f"{block}attention.", "self.query self.key self.value output.dense", D, D)
        | _layers(block, "attention.output.LayerNorm output.LayerNorm", D)
        | feedforward
    )


def weights(kind):
    def drawn(name, shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.3, shape)
        return (values + (len(shape) == 1 and not name.endswith("bias"))).astype(np.float32)

    return {name: drawn(name, shape) for name, shape in _shapes(kind).items()}


def _tokenizer():
    """One token a word, between the marks of start and end."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return dict.fromkeys(("truncation", "padding", "normalizer", "decoder")) | {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": word, "special": True} | flags
            for number, word in enumerate(WORDS[:4])
        ],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
        "model": {
            "type": "WordLevel",
            "vocab": {word: number for number, word in enumerate(WORDS)},
            "unk_token": "<unk>",
        },
    }


def write(kind, folder, **settings):
    """Saves a model of that type, with these changes to its config.json, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    documents = {"config.json": CONFIGS[kind] | {"model_type": kind} | settings}
    if "patch_size" in CONFIGS[kind]:
        documents["preprocessor_config.json"] = {"image_mean": MEAN, "image_std": STDDEV}
    else:
        documents["tokenizer.json"] = _tokenizer()
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content))
    save_file(weights(kind), folder / "model.safetensors", {"format": "pt"})
    return folder


def _by_transformers(kind, folder):
    import torch
    import transformers

    def rounded(tensor):
        return np.round(tensor.double().numpy(force=True), 6).tolist()

    model = transformers.AutoModel.from_pretrained(folder)
    if "patch_size" in CONFIGS[kind]:
        x = torch.tensor((PIXELS / 255 - MEAN) / STDDEV).float().permute(0, 3, 1, 2)
        larger = x.repeat(1, 1, 2, 2)[..., :12, :12]
        options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
        return {
            "features": rounded(model(x).last_hidden_state[:, 0]),
            "larger": rounded(model(larger, **options).last_hidden_state[:, 0]),
        }
    rows = [torch.tensor(row[row >= 0][None]).long() for row in TOKENS]
    found = {"features": [rounded(model(row).last_hidden_state[0].mean(0)) for row in rows]}
    if "bert" not in kind:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        found["losses"] = [rounded(model(row, labels=row).loss) for row in rows]
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        outputs = {kind: _by_transformers(kind, write(kind, Path(root, kind))) for kind in CONFIGS}
    EXPECTED.write_text(json.dumps(outputs) + "\n")
