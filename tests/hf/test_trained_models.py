"""Trained models give what eager attention gives: in outputs, gradients and generated tokens."""

import functools

import pytest
import torch

LEDGER = " ".join(f"On day {day} the river rose by {day * day % 17} inches." for day in range(13))
TEXTS = ["translate English to German: The house is old.", LEDGER]
MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}
GPT2, T5, MINILM = MODELS


@pytest.fixture(scope="module")
def load(transformers):
    """`load(name)`: the tokenizer, the model on sizegen and the model on eager attention."""

    @functools.lru_cache(maxsize=1)
    def loaded(name):
        kind = getattr(transformers, MODELS[name])
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            eager = kind.from_pretrained(name, attn_implementation="eager")
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, kind.from_pretrained(name, attn_implementation="sizegen"), eager

    return loaded


def states_and_gradients(model, text):
    """Of the real tokens, before any head: a vocabulary's logits would take most of the time."""
    real = text.attention_mask.bool()
    if model.config.is_encoder_decoder:
        decoder = {"decoder_input_ids": text.input_ids, "decoder_attention_mask": text.attention_mask}
        outputs = model(**text, **decoder, output_hidden_states=True)
        states = outputs.decoder_hidden_states[-1][real]
    else:
        states = model.base_model(**text).last_hidden_state[real]
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(states, parameters.values(), direction, materialize_grads=True)
    return states, dict(zip(parameters, gradients, strict=True))


def distance(ours, theirs):
    return float((ours - theirs).detach().norm() / theirs.detach().norm())


def check_outputs_and_gradients(tokenizer, ours, eager, side):
    text = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    assert text.input_ids.shape[1] > 128  # past T5's last bucket
    states, gradients = states_and_gradients(ours, text)
    expected_states, expected = states_and_gradients(eager, text)
    assert distance(states, expected_states) < 1e-5
    # A key's bias shifts a whole row, so its gradient is rounding alone; the pooler is unused.
    errors = {
        name: distance(gradients[name], gradient)
        for name, gradient in expected.items()
        if not name.endswith("key.bias") and "pooler" not in name
    }
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}


def check_generation(tokenizer, ours, eager, side, **options):
    text = tokenizer([TEXTS[0], "Yes, and"], padding=True, padding_side=side, return_tensors="pt")
    options |= {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    assert torch.equal(ours.generate(**text, **options), eager.generate(**text, **options))


def test_gpt2(load):
    check_outputs_and_gradients(*load(GPT2), "left")
    check_generation(*load(GPT2), "left")


def test_t5(load):
    check_outputs_and_gradients(*load(T5), "right")
    check_generation(*load(T5), "right", num_beams=2)


@pytest.mark.parametrize("side", ["left", "right"])
def test_minilm(load, side):
    check_outputs_and_gradients(*load(MINILM), side)
