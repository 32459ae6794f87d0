"""What the two workers agree on: the model, the shape of a page, and their messages' tags."""

import functools

from transformers import AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

MODEL = "distilbert/distilgpt2"
PAGE_TOKENS = 16

PROMPT, READY, PULLED = range(3)


@functools.cache
def load(name: str) -> tuple:
    """The tokenizer and the model, from a name on the Hugging Face hub or from a folder."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)
    return AutoTokenizer.from_pretrained(name), model


def cache_shape(config: PretrainedConfig, pages: int) -> tuple[int, ...]:
    """Layer, key or value, page, token, head, channel. The last three make one block."""
    heads = config.num_attention_heads
    return config.num_hidden_layers, 2, pages, PAGE_TOKENS, heads, config.hidden_size // heads
