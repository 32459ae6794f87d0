"""Real vLLM starts with random weights, and gets a trainer's through the backend "towline"."""

import pytest

import models
import towline

PROMPTS = ["The capital of France is", "def fibonacci(n):"]
TOKENS = 8
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


class Client:
    """vLLM's control plane for a trainer, over an LLM of this process."""

    def __init__(self, llm):
        self.llm = llm
        self.start_weight_update = llm.start_weight_update
        self.finish_weight_update = llm.finish_weight_update

    def init_weight_transfer_engine(self, init_info):
        self.llm.init_weight_transfer_engine({"init_info": init_info})

    def update_weights(self, update_info):
        self.llm.update_weights({"update_info": update_info})


def tokens_of_vllm(llm):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    return [list(each.outputs[0].token_ids) for each in llm.generate(PROMPTS, greedy)]


def tokens_of_transformers(model, tokenizer):
    found = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=[])
        found.append(output[0, -TOKENS:].tolist())
    return found


def scenario(parent, url):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from vllm import LLM
    from vllm.config import WeightTransferConfig
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    from towline.weights.vllm import ShardSource, TrainerInitInfo

    folder = models.folder(models.LANGUAGE)
    llm = LLM(
        folder,
        dtype="float32",
        enforce_eager=True,
        max_model_len=512,
        load_format="dummy",
        enable_prefix_caching=False,
        weight_transfer_config=WeightTransferConfig(backend="towline"),
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def start_trainer(size, source, **options):
        """Rank 0 is the last, since it waits for the workers."""
        return [
            WeightTransferTrainerFactory.trainer_init(
                TrainerInitInfo(url, size=size, rank=rank, **options),
                client=Client(llm),
                source=source,
            )
            for rank in reversed(range(size))
        ]

    def update(ranks):
        for rank in ranks:
            rank.send_weights()
        return (
            llm.get_weight_version(),
            tokens_of_vllm(llm),
            tokens_of_transformers(model, tokenizer),
        )

    parent.tell(tokens_of_vllm(llm))
    ranks = start_trainer(1, ShardSource(model), delta=True)
    parent.tell(update(ranks))
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += 5 * weight.std() * (torch.rand_like(weight) < 0.01) * torch.randn_like(weight)
    parent.tell(update(ranks))
    ranks[0].shutdown()

    client, failure = Client(llm), None
    client.init_weight_transfer_engine({"store": url, "timeout": 0.5})
    client.start_weight_update()
    try:
        client.update_weights({"version": 3})
    except Exception as error:
        failure = str(error)
    parent.tell((failure, tokens_of_vllm(llm)))

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    parent.tell(update(start_trainer(2, ModuleSource(model), device="cpu")))
    llm.llm_engine.engine_core.shutdown()


@pytest.mark.timeout(600)
def test_vllm_gives_the_tokens_of_the_trainers_model_after_each_update(spawn):
    with towline.serve_store() as store:
        child = spawn(scenario, store.url, env=ENVIRONMENT, fresh=True)
        random_tokens = child.hear()
        version, tokens, real = child.hear()
        assert (version, tokens) == ("1", real) and real != random_tokens
        version, tokens, trained = child.hear()
        assert (version, tokens) == ("2", trained) and trained != real
        failure, tokens = child.hear()
        assert "no version of 'policy' came" in failure and tokens == trained
        assert child.hear() == ("1", real, real)
        child.join()
