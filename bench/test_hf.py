"""Models of transformers on sizegen beside "sdpa": one random layer of each, with 4 heads of 64, in float32."""

import copy
import functools
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from memory import megabytes_added

import sizegen

ROOT = Path(__file__).resolve().parents[1]
LONGEST = 8192
SMALL = {"vocab_size": 1000, "hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
WIDE = SMALL | {"intermediate_size": 1024}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
GPT2 = SMALL | {"n_positions": 2 * LONGEST, "bos_token_id": 0, "eos_token_id": None}
# The kind of model, its sizes, and whether the first eighth of the text is padding.
MODELS = {
    "gpt2": ("gpt2", GPT2, False),
    "gpt2-padded": ("gpt2", GPT2, True),
    "bert-padded": ("bert", WIDE | {"max_position_embeddings": LONGEST}, True),
    "t5-encoder": (
        "t5",
        {"vocab_size": 1000, "d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": 1},
        False,
    ),
    "mistral-window": ("mistral", GROUPED | {"sliding_window": 256}, False),
}


@pytest.fixture
def twins(monkeypatch):
    """`twins(name)`: the model on each implementation. The folder `kernels` must not hide PyPI's package."""
    monkeypatch.setattr(sys, "path", sorted(sys.path, key=lambda folder: Path(folder).resolve() == ROOT))
    transformers = pytest.importorskip("transformers")
    sizegen.hf.register()

    def make(name):
        kind, sizes, _ = MODELS[name]
        config, models = transformers.AutoConfig.for_model(kind, **sizes), {}
        for implementation in ("sdpa", "sizegen"):
            torch.manual_seed(0)
            model = transformers.AutoModel.from_config(
                copy.deepcopy(config), attn_implementation=implementation
            )
            models[implementation] = (model.encoder if kind == "t5" else model).eval()
        return models

    return make


def compare(benchmark, report, steps, rounds):
    """`steps` has a function for each implementation. They take turns, as the machine's speed drifts."""
    seconds, megabytes, results = defaultdict(list), defaultdict(list), {}

    def timed(name, step):
        start = time.perf_counter()
        results[name] = step()
        seconds[name].append(time.perf_counter() - start)

    def run():
        for name, step in steps.items():
            megabytes[name].append(megabytes_added(functools.partial(timed, name, step)))

    benchmark.pedantic(run, rounds=rounds)
    assert (results["sizegen"] - results["sdpa"]).norm() <= 1e-4 * results["sdpa"].norm()
    for name in steps:
        report(f"seconds, {name}", min(seconds[name]))
        report(f"MB added, {name}", min(megabytes[name]))


def text(name, tokens):
    real = torch.arange(tokens) >= (tokens // 8 if MODELS[name][2] else 0)
    return {"input_ids": torch.arange(tokens)[None] * 37 % 1000, "attention_mask": real[None].long()}


@pytest.mark.parametrize("passes", ["forward", "training"])
@pytest.mark.parametrize("tokens", [512, LONGEST])
@pytest.mark.parametrize("name", MODELS)
def test_transformers_beside_sdpa(benchmark, report, twins, name, tokens, passes):
    def step(model, tokens=tokens):
        with torch.set_grad_enabled(passes == "training"):
            states = model(**text(name, tokens), use_cache=False).last_hidden_state[:, tokens // 8 :]
        if states.requires_grad:
            states.square().mean().backward()
        return states.detach()

    models = twins(name)
    for model in models.values():
        step(model, 512)
    steps = {implementation: lambda model=model: step(model) for implementation, model in models.items()}
    compare(benchmark, report, steps, rounds=5 if tokens == 512 else 1)


@pytest.mark.parametrize("tokens", [512, LONGEST])
@torch.no_grad()
def test_sixteen_tokens_after_a_cache(benchmark, report, twins, tokens):
    models = twins("gpt2")
    cache = models["sdpa"](**text("gpt2", tokens), use_cache=True)[1]

    def step(model):
        for token in torch.arange(16).view(16, 1, 1):
            states = model(token, cache, use_cache=True).last_hidden_state
        cache.crop(-16)
        return states

    compare(benchmark, report, {name: lambda model=model: step(model) for name, model in models.items()}, 5)
