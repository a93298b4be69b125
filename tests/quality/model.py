"""A real model server for the judge's tests. `python -m tests.quality.model` prepares the model, once."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import free_port

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = Path.home() / ".cache/otel-callreceipt/smollm2-135m-instruct.gguf"


def prepare():
    import gguf
    import ml_dtypes  # noqa: F401 (teaches numpy the bfloat16 that the weights are stored in)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    config_path, tokenizer_path, _, weights_path = (Path(hf_hub_download(REPOSITORY, name)) for name in files)
    config, tokenizer = json.loads(config_path.read_bytes()), json.loads(tokenizer_path.read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    MODEL.parent.mkdir(parents=True, exist_ok=True)
    draft = MODEL.with_suffix(f".{os.getpid()}.part")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    gguf.SpecialVocab(config_path.parent, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(weights_path).items():
        tensor = stored.astype("float32")
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring rows; these weights, halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(MODEL)


@contextmanager
def serving(log, key):
    """llama.cpp on loopback, with a context of 1,024 tokens. Gives its endpoint."""
    port = free_port()
    command = ["llama-server", "--model", MODEL, "--host", "127.0.0.1", "--port", str(port), "--api-key", key]
    command += ["--ctx-size", "1024", "--parallel", "1", "--threads", "1", "--offline"]
    with open(log, "w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while not _healthy(port):
                assert server.poll() is None and time.monotonic() < deadline, Path(log).read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _healthy(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


if __name__ == "__main__":
    if not MODEL.exists():
        prepare()
    print(MODEL)
