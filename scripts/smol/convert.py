"""Usage: convert.py FOLDER. Downloads SmolLM2 and writes FOLDER/smol.gguf in 8 bits, without PyTorch."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy to read bfloat16)
import safetensors.numpy

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
EIGHT_BITS = gguf.GGMLQuantizationType.Q8_0


def add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])
    writer.add_add_bos_token(False)


def add_weights(writer: gguf.GGUFWriter, config: dict[str, Any], path: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for source_name, stored in safetensors.numpy.load_file(path).items():
        name, weights = names.get_name(source_name, (".weight",)), stored.astype("float32")
        if heads := rotary.get(source_name.split(".")[-2]):  # llama.cpp wants each head's two halves interleaved
            weights = weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, EIGHT_BITS), raw_dtype=EIGHT_BITS)


def convert(folder: Path) -> None:
    source, unfinished = folder / "smol", folder / "smol.part"
    huggingface_hub.snapshot_download(REPOSITORY, local_dir=source, allow_patterns=["*.json", "model.safetensors"])
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(unfinished, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, json.loads((source / "tokenizer.json").read_bytes()))
    add_weights(writer, config, source / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(folder / "smol.gguf")


if __name__ == "__main__":
    convert(Path(sys.argv[1]))
