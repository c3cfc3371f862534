"""Whatever goes wrong on one rank is an error on all of them, and no hang."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rank_processes import Processes

import sizegen
from sizegen import rpe
from sizegen._attention import Backward, Forward

SHARE, TOKENS = 5, 15


class Scaled(rpe.Bias):
    def __init__(self, values, factor=1.0):
        self.values, self.factor = values, factor

    def block(self, rows, cols):
        return self.factor * self.values[None, cols]


def attend(group, **changes):
    features = {name: torch.ones(2, SHARE, 4, requires_grad=True) for name in ("query", "key", "value")}
    return sizegen.distributed.attention(group=group, **features | changes)


def error_of(function, *arguments, **options):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as caught:
        function(*arguments, **options)
    return f"{caught.typename}: {caught.value}"


def still_works(group):
    torch.testing.assert_close(attend(group), torch.ones(2, SHARE, 4))


def _nudged(odd, *shape):
    tensor = torch.ones(shape)
    tensor.view(-1)[-2] += odd * 2**-23
    return tensor


# What the error names, and the arguments of the odd rank or of the others.
DIFFERENCES = {
    "is_causal": ("is_causal", lambda odd: {"is_causal": odd}),
    "scale": ("scale", lambda odd: {"scale": 1 + odd}),
    "pool": ("pool", lambda odd: {"pool": "sum" if odd else "mean"}),
    "dropout_p": ("dropout_p", lambda odd: {"dropout_p": odd / 2}),
    "value size": ("value's shape", lambda odd: {"value": torch.ones(2, SHARE, 4 + odd)}),
    "gradient": ("whether key needs", lambda odd: {"key": torch.ones(2, SHARE, 4, requires_grad=odd)}),
    "ptr": ("ptr", lambda odd: {"ptr": torch.tensor([0, 3 + odd, TOKENS])}),
    "weights": ("weights", lambda odd: {"weights": _nudged(odd, TOKENS)}),
    "mask": ("attn_mask", lambda odd: {"attn_mask": _nudged(odd, TOKENS, TOKENS)}),
    "points": ("bias", lambda odd: {"bias": rpe.Distance(_nudged(odd, TOKENS, 3), torch.ones(2))}),
    "trained table": ("bias", lambda odd: {"bias": rpe.Offset(torch.ones(2, 3, requires_grad=odd))}),
    "window": ("bias", lambda odd: {"bias": rpe.Window(2 + odd, 0)}),
    "no bias": ("bias", lambda odd: {} if odd else {"bias": rpe.Window(2, 0)}),
    "own tensor": ("bias", lambda odd: {"bias": Scaled(_nudged(odd, TOKENS))}),
    "own number": ("bias", lambda odd: {"bias": Scaled(torch.ones(TOKENS), 1.0 + odd)}),
    "function": ("score_mod", lambda odd: {"score_mod": lambda s, b, h, i, j: s.sin() if odd else s.cos()}),
    "unfused function": (
        "score_mod",
        lambda odd: {"score_mod": lambda s, b, h, i, j: s.sin() if odd else s.cos(), "backend": "reference"},
    ),
}


def differing(group, name):
    message = error_of(attend, group, **DIFFERENCES[name][1](dist.get_rank(group) == 2))
    still_works(group)
    return message


@pytest.mark.parametrize("name", DIFFERENCES)
def test_arguments_that_differ(ranks, name):
    for message in ranks(3, differing, name):
        assert message.startswith("ValueError") and "on rank 2" in message
        assert DIFFERENCES[name][0] in message.partition("must be the same on every rank")[0]


def bad_on_one_rank(group, changes):
    message = error_of(attend, group, **changes if dist.get_rank(group) == 1 else {})
    still_works(group)
    return message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"query": None}, "query must be a tensor"),
        ({"pool": "max"}, "pool must be"),
        ({"causal": True}, "causal"),
    ],
)
def test_a_bad_argument_on_one_rank(ranks, changes, words):
    first, own, last = ranks(3, bad_on_one_rank, changes)
    assert (
        words in own
        and first == last == f"RuntimeError: sizegen.distributed.attention failed on rank 1, with {own}"
    )


def out_of_range(group, backend):
    table = torch.zeros(TOKENS - 2)
    options = {"score_mod": lambda s, b, h, i, j: s + table[i - j], "backend": backend}
    attend(group, **options, bias=rpe.Window(TOKENS - 3, 0))
    with pytest.raises((IndexError, RuntimeError)) as caught:
        attend(group, **options, is_causal=True)
    return str(caught.value)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_function_may_read_out_of_range_on_hidden_pairs_alone(ranks, backend):
    assert all("out of range" in message for message in ranks(3, out_of_range, backend))


def off_the_cpu(group):
    return error_of(sizegen.distributed.attention, *torch.ones(3, SHARE, 4, device="meta"), group=group)


def test_gloo_takes_cpu_tensors_alone(ranks):
    assert all("use NCCL" in message for message in ranks(2, off_the_cpu))


def _out_of_memory(*_):
    raise RuntimeError("out of memory")


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def failing(group, stage, fault):
    is_faulty = dist.get_rank(group) == 1
    if is_faulty and stage is None:
        fault()
    with mock.patch.object(stage, "add", fault) if is_faulty else contextlib.nullcontext():
        return error_of(lambda: attend(group).sum().backward())


@pytest.mark.parametrize("stage", [Forward, Backward])
def test_an_error_in_the_middle_of_a_pass(ranks, stage):
    assert all("out of memory" in message for message in ranks(3, failing, stage, _out_of_memory))
    ranks(3, still_works)


@pytest.mark.parametrize("stage", [None, Forward, Backward])
def test_a_rank_that_dies(tmp_path, stage):
    """The others stay alive, so that no closed connection of theirs can end a wait."""
    with contextlib.closing(Processes(3, tmp_path)) as processes:
        first, dead, last = processes.run(3, failing, stage, _die)
    assert dead is None and "lost contact with rank 1" in first and "lost contact with rank 1" in last


def out_of_step(group, skips):
    outputs, rank = [attend(group), attend(group)], dist.get_rank(group)
    message = error_of(attend, group) if skips and rank else error_of(outputs[rank].sum().backward)
    still_works(group)
    return message


@pytest.mark.parametrize("skips", [True, False], ids=["a backward pass left out", "in another order"])
def test_ranks_out_of_step(ranks, skips):
    assert all(
        "rank 0 is in the backward pass of call" in message for message in ranks(2, out_of_step, skips)
    )


def second_derivative(group):
    query = torch.randn(2, SHARE, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(attend(group, query=query).sum(), query, create_graph=True)
    return error_of((gradient + query).square().sum().backward)


def test_a_second_derivative_is_an_error(ranks):
    assert all("no second derivative" in message for message in ranks(2, second_derivative))


def changed_bias(group, change):
    bias = Scaled(torch.ones(TOKENS, requires_grad=True))
    output = attend(group, bias=bias)
    with torch.no_grad():
        if change == "in place":
            bias.values += 1
        else:
            setattr(bias, change, torch.ones(TOKENS, requires_grad=True) if change == "values" else 2.0)
    return error_of(output.sum().backward)


@pytest.mark.parametrize("change", ["in place", "values", "factor"])
def test_a_bias_that_changes_between_the_passes(ranks, change):
    assert all("inplace" in message or "has changed" in message for message in ranks(3, changed_bias, change))


class PerRow(rpe.Bias):
    def __init__(self):
        self.early, self.late = (torch.ones(TOKENS, requires_grad=True) for _ in range(2))

    def block(self, rows, cols):
        return (self.early if rows.start == 0 else self.late)[None, cols]


def unseen_tensor(group):
    return error_of(attend(group, bias=PerRow()).sum().backward)


def test_a_gradient_that_cannot_be_summed_is_an_error(ranks):
    assert all("cannot sum the gradient" in message for message in ranks(3, unseen_tensor))


def test_without_a_process_group():
    assert "torchrun" in error_of(attend, None)
