"""Download SmolLM2-135M-Instruct and write it as GGUF. Needs `gguf` and `huggingface_hub`; no torch.

usage: python smollm_to_gguf.py OUT.gguf
"""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def get(name):
    return Path(hf_hub_download(REPO, name))


def load(name):
    return json.loads(get(name).read_text(encoding="utf-8"))


cfg, tok, tok_cfg = load("config.json"), load("tokenizer.json"), load("tokenizer_config.json")
heads, kv_heads = cfg["num_attention_heads"], cfg["num_key_value_heads"]

w = gguf.GGUFWriter(sys.argv[1], "llama")
w.add_name("SmolLM2-135M-Instruct")
w.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
w.add_quantization_version(gguf.GGML_QUANT_VERSION)
w.add_block_count(cfg["num_hidden_layers"])
w.add_context_length(cfg["max_position_embeddings"])
w.add_embedding_length(cfg["hidden_size"])
w.add_feed_forward_length(cfg["intermediate_size"])
w.add_head_count(heads)
w.add_head_count_kv(kv_heads)
w.add_rope_freq_base(cfg["rope_theta"])
w.add_rope_dimension_count(cfg["hidden_size"] // heads)
w.add_layer_norm_rms_eps(cfg["rms_norm_eps"])

vocab = sorted(tok["model"]["vocab"], key=tok["model"]["vocab"].get)
special = {t["id"] for t in tok["added_tokens"] if t["special"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(vocab)
w.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))])
w.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tok["model"]["merges"]])
w.add_bos_token_id(cfg["bos_token_id"])
w.add_eos_token_id(cfg["eos_token_id"])
w.add_add_bos_token(False)
w.add_chat_template(tok_cfg["chat_template"])

raw = get("model.safetensors").read_bytes()
(size,) = struct.unpack("<Q", raw[:8])
index = json.loads(raw[8 : 8 + size])
index.pop("__metadata__", None)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, cfg["num_hidden_layers"])
for name, info in index.items():
    assert info["dtype"] == "BF16", info
    start, end = (8 + size + o for o in info["data_offsets"])
    t = (np.frombuffer(raw[start:end], "<u2").astype("<u4") << 16).view("<f4").reshape(info["shape"])
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        # Hugging Face keeps each head's rotary pairs as two halves; GGUF wants them interleaved.
        n = heads if "q_proj" in name else kv_heads
        t = t.reshape(n, 2, -1, t.shape[1]).transpose(0, 2, 1, 3).reshape(t.shape)
    kind = gguf.GGMLQuantizationType.Q8_0 if t.ndim == 2 else gguf.GGMLQuantizationType.F32
    w.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(t, kind), raw_dtype=kind)

w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
