"""The model, and the text that it learns."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXT = "A towline carries the newest weights from the trainer to every replica."


@functools.cache
def load() -> tuple[torch.nn.Module, torch.Tensor]:
    """The model without dropout, and the text's tokens."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").eval()
    return model, AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids


def loss_of(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:])
