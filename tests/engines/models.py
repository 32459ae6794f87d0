"""The small models that engines serve. Run as a program, it downloads them."""

from huggingface_hub import snapshot_download

EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": ["onnx/*"]}


def folder(name):
    return snapshot_download(name, local_files_only=True, **_FILES)


if __name__ == "__main__":
    for name in EMBEDDING, LANGUAGE:
        snapshot_download(name, **_FILES)
