import itertools
import math
from collections import Counter

import pytest
import torch

from sizegen.theory import limit
from sizegen.theory.limit import KGramTask, LimitTransformer, ModPTask, SimpleTask


def random_model(seed=0, **sizes):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = LimitTransformer(3, 2, width=8, **sizes)
        for layer in model.layers:
            layer.bias.data.normal_()
            layer.query_key.data *= 4
    return model


def random_word(length, seed=0):
    return torch.randint(3, (length,), generator=torch.Generator().manual_seed(seed))


def by_definition(model, word):
    """One position and one head at a time."""
    state = torch.stack(
        [model.embedding[x] + model.position[i % model.period] for i, x in enumerate(word, 1)]
    )
    for layer in model.layers:
        rows = []
        for i, row in enumerate(state):
            for query_key, value, table in zip(layer.query_key, layer.value, layer.bias, strict=True):
                content = state[: i + 1] @ (state[i] @ query_key)
                bias = torch.stack(
                    [table[i - j] if i - j <= model.window else 0 * table[0] for j in range(i + 1)]
                )
                if model.precision is None:
                    weights = (content + math.log(i + 1) * bias).exp()
                else:
                    weights = len(word) ** (content + bias)
                    weights = weights * (weights > weights.max() / 2**model.precision)
                row = row + weights / weights.sum() @ state[: i + 1] @ value
            rows.append(row + layer.contract(layer.expand(row).relu()))
        state = torch.stack(rows)
    return model.readout(state)


@pytest.mark.parametrize("precision", [None, 3])
@pytest.mark.parametrize("layers", [1, 2])
def test_outputs_and_gradients_follow_the_definition(layers, precision):
    model, word = (
        random_model(layers=layers, heads=2, period=3, window=2, precision=precision),
        random_word(19),
    )
    expected = by_definition(model, word)
    torch.testing.assert_close(model(word), expected)
    torch.testing.assert_close(model.last(torch.stack([word.flip(0), word]))[1], expected[-1])
    tables = [layer.bias for layer in model.layers]
    gradients = [torch.autograd.grad(output.mean(), tables) for output in (model(word), expected)]
    torch.testing.assert_close(*gradients)


def test_logit_margin_is_the_least_gap_that_words_attain():
    model = random_model(heads=2, period=2, window=1, precision=4).double()
    [layer], seen = model.layers, {}
    for length in (4, 5):
        for word in itertools.product(range(3), repeat=length):
            state = (model.embedding[list(word)] + model.position[torch.arange(1, length + 1) % 2]).detach()
            for head in range(2):
                logits = state @ (state[-1] @ layer.query_key[head].detach())
                logits[-2:] += layer.bias[head].detach().flip(0)
                seen.setdefault((head, length, word[-1]), set()).update(round(x, 10) for x in logits.tolist())
    gaps = [b - a for logits in seen.values() for a, b in itertools.pairwise(sorted(logits))]
    assert limit.logit_margin(model) == pytest.approx(min(gaps), abs=1e-9)


def counting_model(scores, precision, **sizes):
    """Its logit for token s is scores[s], and it outputs the attention given to each token."""
    model = LimitTransformer(3, 3, width=7, precision=precision, **sizes).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.embedding[:, :3], model.embedding[:, 3] = torch.eye(3), 1
    model.layers[0].query_key[0, 3, :3] = torch.tensor(scores)
    model.layers[0].value[0, :3, 4:] = model.readout.weight[:, 4:] = torch.eye(3)
    return model


def test_attention_is_a_hardmax_from_the_hardmax_length():
    model = counting_model([1.0, 1.0, 0.5], precision=3)
    assert (limit.logit_margin(model), limit.hardmax_length(model)) == (0.5, 64)
    word = torch.tensor([0, 0, 0, 1] + [2] * 61)
    torch.testing.assert_close(model.last(word), torch.tensor([0.75, 0.25, 0]))
    torch.testing.assert_close(model.last(word[:64]), torch.tensor([0.75, 0.25, 0]))
    assert model.last(word[:63])[2] > 0.5
    assert limit.hardmax_length(counting_model([0.0, 0.0, 0.0], 3)) == 1
    assert limit.hardmax_length(counting_model([0.0, 1e-6, 0.0], 3)) == math.inf


def test_positional_margin():
    model = LimitTransformer(2, layers=2, heads=2, window=2)
    model.layers[0].bias.data = torch.tensor([[3.0, 3.0, 0.0], [0.25, 0.5, 1.0]])
    assert limit.positional_margin(model) == 0.5


def test_scaling_indices():
    def log10(model, error, **options):
        return limit.scaling_index(model, error, **options).log10

    one = counting_model([1.0, 1.0, 0.5], precision=3, period=2, window=3)
    lipschitz = 2**0.5 * 2  # the longest input, times 1 + the value's norm
    assert 10 ** log10(one, 0.1) == pytest.approx(lipschitz**2 * 2**7 * 3**6 * 3**2 / 0.1**2)
    assert 10 ** log10(one, 1e6) == pytest.approx(64)
    assert log10(one, 0.1, dirichlet=0.5) == pytest.approx(6)
    two = LimitTransformer(2, layers=2)
    for bias, exponent in [(0.0, 3), (0.875, 8)]:
        two.layers[0].bias.data.fill_(bias)
        assert log10(two, 0.001) - log10(two, 0.01) == pytest.approx(exponent)
    assert "ignores the model" in str(limit.scaling_index(LimitTransformer(2, precision=8), 0.1, dirichlet=1))
    assert "not a certified length" in str(limit.scaling_index(two, 0.1))
    with pytest.raises(ValueError, match="one layer at finite precision"):
        limit.scaling_index(LimitTransformer(2), 0.1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("length", [300, 3001])
def test_matched_frequencies_err_by_rounding_only(seed, length):
    model, word = counting_model([0.0, 0.0, 0.0], 8, period=3, window=2), random_word(50_000 + seed, seed)
    word[::3] = 0
    short = limit.match_frequencies(model, word, length)
    assert length - 3 < len(short) <= length and len(short) % 3 == len(word) % 3
    assert short[-3:].tolist() == word[-3:].tolist() and not short[::3].any()
    assert (model.last(short) - model.last(word)).abs().max() <= (3 + 3) / len(short)


def test_rare_tokens_that_hold_the_attention_keep_their_proportions():
    model, word = counting_model([1.0, 1.0, 0.0], 4, period=2), torch.full((100_000,), 2)
    word[:10], word[500:530] = 0, 1
    torch.testing.assert_close(
        model.last(limit.match_frequencies(model, word, 100)), torch.tensor([0.25, 0.75, 0])
    )


def test_kept_blocks_preserve_residues_patterns_and_drift():
    model, length = random_model(layers=2, period=2, window=2), 400_000
    word = (torch.arange(length) // 2 % 2).where(torch.arange(length) < length // 4, 2)
    short = limit.keep_blocks(model, word, 8000)
    assert abs(len(short) - 8000) < 5 * 8000 ** (2 / 3) * 2  # five standard deviations
    assert (
        len(short) % 2 == 0
        and torch.equal(short[::2], short[1::2])
        and short.tolist() == sorted(short.tolist(), key=lambda x: x == 2)
    )

    def patterns(tokens):
        return Counter(zip(tokens.tolist(), tokens[2:].tolist(), strict=False))

    long_counts, short_counts = patterns(word), patterns(short)
    for pattern in short_counts:
        assert abs(short_counts[pattern] / len(short) - long_counts[pattern] / length) < 3 * 8000 ** (-1 / 3)
    # Sampling single tokens would break half of the alternations.
    assert short_counts[0, 0] + short_counts[1, 1] < 0.1 * (short_counts[0, 1] + short_counts[1, 0])
    assert torch.equal(short, limit.keep_blocks(model, word, 8000))
    assert torch.equal(limit.keep_blocks(model, word[:50], 60), word[:50])


def simple(word):
    zeros, ones = word.count(0), word.count(1)
    return [math.sin(2.5 * (zeros - ones) / (zeros + ones)) if zeros + ones else math.nan]


def mod_p(word):
    return [sum(word[1::3]) / len(word[1::3]) if word[1::3] else math.nan]


def k_gram(word):
    followers = [word[t] for t in range(2, len(word)) if word[t - 2 : t] == word[-2:]]
    return [followers.count(s) / len(followers) if followers else math.nan for s in range(3)]


@pytest.mark.parametrize(
    ("task", "answer"), [(SimpleTask(2.5), simple), (ModPTask(3, 2), mod_p), (KGramTask(2, 3), k_gram)]
)
def test_tasks(task, answer):
    tokens = task.sample(16, 25, torch.Generator().manual_seed(0))
    expected = torch.tensor([[answer(word[:n]) for n in range(1, 26)] for word in tokens.tolist()])
    torch.testing.assert_close(task.targets(tokens), expected, equal_nan=True)
    model = task.model()
    assert model(tokens).shape == expected.shape and len(tokens.unique()) == model.vocabulary


def test_bad_input():
    with pytest.raises(ValueError, match="from 0 to 2"):
        random_model()(torch.tensor([0, 3]))
    with pytest.raises(ValueError, match="one layer"):
        limit.match_frequencies(random_model(layers=2), random_word(100), 10)
    with pytest.raises(ValueError, match="finite precision"):
        limit.hardmax_length(random_model())
    with pytest.raises(ValueError, match="at most 8"):
        KGramTask(40)
