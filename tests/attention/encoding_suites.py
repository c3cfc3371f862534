"""What every encoding must do. Its test file subclasses one of these, and sets `make` to its dense oracle."""

import dense_oracle as oracle
import pytest
import torch
from dense_oracle import check, features

from sizegen._bias import Interval, Layout

POOLS = pytest.mark.parametrize("pool", [None, "mean"])
BOUNDS = [0, 5, 5, 6, 76, 119, 119]


def term_of(encoding, rows, cols):
    layout = Layout((), 2, rows, cols, False, torch.device("cpu"), torch.float64)
    return encoding.make(**encoding.tensors)._term(layout).cast(torch.float64)


def bound_of(term, rows, cols):
    own = term.take(rows, cols).operands
    roles = term.kind._roles.items()
    boxes = {
        name: Interval(*own[name][0].aminmax(dim=1, keepdim=True))
        for name, role in roles
        if role.per in ("query", "key")
    }
    ends = [[[cols.start - rows.stop + 1]], [[cols.stop - 1 - rows.start]]]
    return term.bound(Interval(*torch.tensor(ends).double()), boxes)[:, 0]


class Any:
    @POOLS
    def test_float32(self, target, pool):
        check(target, *features((), 2, 141, 141), self.make(2, 141, 141), pool=pool)

    @POOLS
    @pytest.mark.parametrize("dtype", oracle.HALF_DTYPES, ids=str)
    def test_half_features_take_a_float32_bias(self, target, dtype, pool):
        check(target, *features((), 2, 141, 141, 32, dtype=dtype), self.make(2, 141, 141), pool=pool)

    def test_whole_tiles(self, fast):
        check(
            fast, *features((), 2, 128, 128, 64, dtype=torch.bfloat16), self.make(2, 128, 128), is_causal=True
        )

    @POOLS
    def test_ragged_batch(self, target, pool):
        bias = oracle.within_segments(self.make, 2, BOUNDS)
        check(
            target,
            *features((), 2, 119, 119),
            bias,
            ptr=torch.tensor(BOUNDS),
            pool=pool,
            is_causal=pool is None,
        )

    def test_gradient_of_one_tensor_alone(self, fast):
        bias = self.make(2, 20, 20)
        for name in bias.tensors:
            check(fast, *features((), 2, 20, 20), bias, wanted=[f"{name}0"])

    def test_block_gives_the_dense_bias(self):
        bias = self.make(2, 30, 30)
        tensors = {name: tensor.double() for name, tensor in bias.tensors.items()}
        block = (bias.make(**tensors) + bias.make(**tensors)).block(slice(3, 11), slice(20, 29))
        torch.testing.assert_close(block, 2 * bias.dense(**tensors)[..., 3:11, 20:29], rtol=1e-12, atol=1e-12)

    @pytest.mark.parametrize("in_value", [True, False], ids=["value", "gradient"])
    def test_an_error_of_a_thousandth_would_be_noticed(self, fast, in_value):
        bias = self.make(2, 141, 141)
        for name in bias.tensors:

            def spoiled(name=name, **tensors):
                error = tensors[name].detach() if in_value else tensors[name] - tensors[name].detach()
                return bias.make(**tensors | {name: tensors[name] + 1e-3 * error})

            with pytest.raises(AssertionError, match="^output: error" if in_value else f"^{name}0: error"):
                check(fast, *features((), 2, 141, 141), bias._replace(make=spoiled))


class BuiltIn(Any):
    def test_many_tiles(self, native):
        dtype = torch.bfloat16 if native.device == "cuda" else torch.float32
        check(native, *features((), 2, 1024, 1024, 64, dtype=dtype), self.make(2, 1024, 1024))


class Cross(BuiltIn):
    def test_bounds_hold_on_every_tile(self):
        bias = self.make(2, 60, 60)
        term, dense = (
            term_of(bias, 60, 60),
            bias.dense(**{name: x.double() for name, x in bias.tensors.items()}),
        )
        for row, col, height, width in zip(
            *torch.randint(50, (2, 100)).tolist(), *torch.randint(1, 9, (2, 100)).tolist(), strict=True
        ):
            rows, cols = slice(row, row + height), slice(col, col + width)
            bound = bound_of(term, rows, cols)
            assert (dense[:, rows, cols].flatten(1).amax(1) <= bound + 1e-12).all() and (
                bound < torch.inf
            ).all()

    def test_cross_attention_with_one_bias_for_all_heads(self, target):
        check(target, *features((2,), 2, 43, 111), self.make(1, 43, 111))


class PerToken(Cross):
    def test_each_sequence_has_its_own_tokens(self, target):
        check(target, *features((2, 1), 2, 43, 43), self.make(2, 43, 43, batch=(2, 1)), pool="mean")

    def test_permuting_the_operands_permutes_the_bias(self):
        term, rows, cols = term_of(self.make(2, 20, 30), 20, 30), torch.randperm(20), torch.randperm(30)
        whole = slice(None), slice(None)
        torch.testing.assert_close(
            term.take(rows, cols).block(*whole), term.block(*whole)[..., rows, :][..., cols]
        )


class OfPoints(PerToken):
    def test_nan_in_a_real_point_is_not_swallowed(self, target):
        bias = self.make(2, 26, 26)
        bias.tensors["points"][5, 0] = torch.nan
        bias = bias.make(**{name: tensor.to(target.device) for name, tensor in bias.tensors.items()})
        assert (
            target.attention(*(x.to(target.device) for x in features((), 2, 26, 26)), bias=bias).isnan().all()
        )

    def test_points_far_from_the_origin_and_coincident(self, target):
        bias = self.make(2, 26, 26)
        bias.tensors["points"] += 1000
        bias.tensors["points"][5:9] = bias.tensors["points"][4]
        check(target, *features((), 2, 26, 26), bias)

    @pytest.mark.parametrize("dims", [3, 5])
    def test_float64_points_are_subtracted_before_they_are_rounded(self, target, dims):
        """Two clouds at map coordinates, so that no one origin would serve both."""
        bias = self.make(2, 40, 40, dims=dims)
        places = torch.tensor([412_000.0, 5_203_000.0, 300.0, 1.0, -7e5], dtype=torch.float64)[:dims]
        places = places * torch.tensor([1, -1]).repeat_interleave(20)[:, None]
        far = bias._replace(
            make=lambda points, **rest: bias.make(points=points + places.to(points.device), **rest)
        )
        check(target, *features((), 2, 40, 40), far, ptr=torch.tensor([0, 20, 40]))

    @pytest.mark.parametrize(
        ("dtype", "epoch"),
        [(torch.int32, 1_700_000_000), (torch.int64, 17 * 10**17), (torch.float64, 1_700_000_040_123_456)],
        ids=str,
    )
    def test_timestamps(self, target, dtype, epoch):
        """In two segments that lie years apart, and with padding."""
        bias, times = self.make(2, 40, 40, dims=1), torch.randint(4, (40, 1))
        weights = (torch.arange(40) % 7 > 0).float()
        stamps = (times + epoch - epoch // 9 * (torch.arange(40)[:, None] < 20)) * weights[:, None].long()
        del bias.tensors["points"]
        stamped = bias._replace(
            make=lambda **rest: bias.make(points=stamps.to(target.device, dtype), **rest),
            dense=lambda **rest: bias.dense(points=times.to(*rest.values()), **rest),
        )
        check(target, *features((), 2, 40, 40), stamped, weights=weights, ptr=torch.tensor([0, 20, 20, 40]))

    def test_one_point_at_1e20(self, target):
        bias = self.make(2, 40, 40)
        bias.tensors["points"][7] = 1e20
        if "weight" in bias.tensors:
            bias.tensors["weight"] = -bias.tensors["weight"].abs()
        # The oracle's own squares would overflow in float32.
        wide = bias._replace(
            dense=lambda **t: bias.dense(**{n: x.double() for n, x in t.items()}).to(t["points"].dtype)
        )
        check(target, *features((), 2, 40, 40), wide)
