"""Small random models cover what the trained ones lack. The oracle is eager attention."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sizegen

TOKENS = 23
DECODER = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ENCODER = {name: size for name, size in DECODER.items() if name not in ("num_key_value_heads", "head_dim")}
T5 = {
    "vocab_size": 50,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 2,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 9,
    "decoder_start_token_id": 0,
    "eos_token_id": None,
    "dropout_rate": 0.0,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
CONFIGS = {
    "llama": DECODER,  # grouped heads
    "mistral": DECODER | {"sliding_window": 5},
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": 5},  # sinks
    "llama4_text": DECODER | EXPERTS | {"attention_chunk_size": 6, "intermediate_size_mlp": 32},
    "modernbert": ENCODER | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "bert": ENCODER,
    "t5": T5,
    "mt5": T5,
    "umt5": T5,
    "switch_transformers": T5 | {"num_decoder_layers": 2, "num_experts": 2},  # passes its bias whole
}
GENERATE = [name for name in CONFIGS if "bert" not in name]

pytestmark = pytest.mark.filterwarnings("error:this model computes with its attention mask")


@pytest.fixture
def twins(transformers):
    """`twins(name)`: the same random model on sizegen and on eager attention."""

    def make(name, **changes):
        config = transformers.AutoConfig.for_model(name, **CONFIGS.get(name, DECODER) | changes)
        kind = (
            transformers.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        kind = transformers.AutoModelForMaskedLM if "bert" in name else kind
        ours, eager = (
            kind.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()
            for implementation in ("sizegen", "eager")
        )
        ours.load_state_dict(eager.state_dict())
        return ours, eager

    return make


def batch(side, tokens=TOKENS):
    real = torch.arange(tokens) < torch.tensor([[tokens], [tokens - (0 if side is None else 9)]])
    return {
        "input_ids": torch.randint(2, 50, (2, tokens)),
        "attention_mask": (real.flip(1) if side == "left" else real).long(),
    }


def with_decoder(model, text):
    if not model.config.is_encoder_decoder:
        return text
    return text | {"decoder_input_ids": text["input_ids"], "decoder_attention_mask": text["attention_mask"]}


def assert_close(ours, theirs):
    torch.testing.assert_close(
        ours, theirs, rtol=1e-4, atol=1e-4 * max(1, float(theirs.detach().abs().max()))
    )


def assert_alike(ours, eager, real=..., **inputs):
    logits = [model(**inputs).logits[real] for model in (ours, eager)]
    assert_close(*logits)
    direction = torch.randn_like(logits[0])
    for own in logits:
        own.backward(direction)
    for own, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        if expected.grad is not None:
            assert_close(own.grad, expected.grad)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_gradients(twins, name, side):
    (ours, eager), text = twins(name), batch(side)
    assert_alike(ours, eager, text["attention_mask"].bool(), **with_decoder(ours, text))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", GENERATE)
def test_cached_generation(twins, name, cache):
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    text = batch("left", 12)
    ours, eager = (model.generate(**text, **options, cache_implementation=cache) for model in twins(name))
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(eager.logits))


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_several_tokens_after_a_cache(twins, transformers, name):
    (ours, eager), ids = twins(name), batch(None)["input_ids"]
    source, argument = ({"input_ids": ids}, "decoder_input_ids") if name == "t5" else ({}, "input_ids")
    first = ours(**source, **{argument: ids[:, :14]}, use_cache=True)
    (cache_name,) = (key for key, value in first.items() if isinstance(value, transformers.Cache))
    rest = ours(**source, **{argument: ids[:, 14:], cache_name: first[cache_name]})
    assert_close(rest.logits, eager(**source, **{argument: ids}).logits[:, 14:])


@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
def test_packed_documents_stay_apart(twins, marked_by):
    (ours, eager), ids, lengths = twins("mistral"), torch.randint(2, 50, (1, 20)), [8, 1, 11]
    bounds = torch.tensor([0, 8, 9, 20], dtype=torch.int32)
    marks = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "use_cache": False,
    }
    if marked_by == "cu_seq_lens":  # with a cache, transformers does not look at the positions
        marks |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 11, "use_cache": True}
    apart = torch.cat([eager(document).logits for document in ids.split(lengths, 1)], 1)
    assert_close(ours(ids, **marks).logits, apart)


@pytest.mark.parametrize("name", ["llama", "switch_transformers"])
def test_a_users_own_mask(twins, name):
    ours, eager = twins(name)
    argument = "decoder_attention_mask" if ours.config.is_encoder_decoder else "attention_mask"
    assert_alike(
        ours, eager, **with_decoder(ours, batch(None)) | {argument: torch.randn(2, 1, TOKENS, TOKENS)}
    )


def test_a_decoder_made_bidirectional(twins):
    assert_alike(*twins("llama", is_causal=False), **batch(None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(twins, reentrant):
    (ours, eager), text = twins("t5"), batch("right")
    ours.train().activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(ours, eager, **with_decoder(ours, text), use_cache=False)


def test_dropout_acts_in_training_alone(twins):
    (ours, eager), text = twins("llama", attention_dropout=0.5), batch(None)
    assert_close(ours(**text).logits, eager(**text).logits)
    assert (ours.train()(**text).logits - eager(**text).logits).abs().max() > 0.1


@pytest.mark.exhaustive
def test_under_torch_compile(twins):
    (ours, eager), text = twins("mistral", num_hidden_layers=1), batch("right")
    real = text["attention_mask"].bool()
    assert_close(torch.compile(ours, backend="eager")(**text).logits[real], eager(**text).logits[real])


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        stored = [
            x.untyped_storage().nbytes() // x.itemsize for x in tree_leaves(result) if type(x) is torch.Tensor
        ]
        self.size = max([self.size, *stored])
        return result


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text", "modernbert", "t5"])
def test_no_tensor_has_an_entry_for_each_pair(twins, name):
    def largest(model, tokens):
        with LargestTensor() as mode:
            (model.encoder if name == "t5" else model)(**batch("left", tokens))[0].sum().backward()
        return mode.size

    ours, eager = (largest(model, 384) / largest(model, 192) for model in twins(name, num_hidden_layers=1))
    assert ours <= 2 and eager > 3


def test_a_model_that_computes_with_its_mask_gets_it_whole_and_warns(twins):
    def hide_first_key(layer, arguments, options):
        options["attention_mask"][:, :, 1:, 0] = torch.finfo(torch.float32).min

    models, text = twins("llama"), batch("right")
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_first_key, with_kwargs=True)
    with pytest.warns(UserWarning, match="quadratic in the tokens"):
        assert_alike(*models, **text)


@pytest.mark.parametrize(
    "argument", [{"output_attentions": True}, {"head_mask": torch.ones(4)}, {"deterministic": True}], ids=min
)
def test_an_argument_that_cannot_be_honoured_is_an_error(twins, argument):
    with pytest.raises(ValueError, match=f"cannot honour the argument '{next(iter(argument))}'"):
        twins("llama")[0](**batch(None), **argument)


def test_a_model_with_attention_of_its_own_is_refused(transformers):
    config = transformers.BloomConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="BloomModel computes its attention itself"):
        transformers.AutoModel.from_config(config, attn_implementation="sizegen")


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (False, 3)])
def test_a_layer_that_passes_no_mask(transformers, causal, window):
    query, (key, value) = torch.randn(1, 2, 4, 8), torch.randn(2, 1, 2, 9, 8)
    offsets = torch.arange(9) - torch.arange(5, 9)[:, None]
    visible = (offsets.abs() < (window or 9)) & ((offsets <= 0) | (not causal))
    attend = transformers.AttentionInterface()["sizegen"]
    output, _ = attend(torch.nn.Module(), query, key, value, None, is_causal=causal, sliding_window=window)
    assert_close(
        output.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)
    )


def test_registering_again_changes_nothing(transformers):
    before = transformers.PreTrainedModel.get_correct_attn_implementation
    sizegen.hf.register()
    assert transformers.PreTrainedModel.get_correct_attn_implementation is before
