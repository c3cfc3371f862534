"""A tile plan covers every visible pair once, and visits no key that a whole tile cannot see."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sizegen._attention.call import Call


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.data(), st.lists(st.integers(0, 20), min_size=1, max_size=5).filter(sum), st.booleans(), st.booleans()
)
def test_plans(data, lengths, causal, ragged):
    keys = sum(lengths)
    total_rows = keys if ragged else data.draw(st.integers(1, 40))
    first = data.draw(st.integers(0, total_rows - 1))
    rows = data.draw(st.integers(1, total_rows - first))
    segments = torch.tensor([0, *lengths]).cumsum(0)
    i, j = torch.arange(first, first + rows)[:, None], torch.arange(keys)
    visible = (j <= i) | (not causal)
    band = data.draw(
        st.none() | st.lists(st.integers(-30, 0 if causal else 30), min_size=2, max_size=2).map(sorted)
    )
    if band is not None:
        visible &= (band[0] <= j - i) & (j - i <= band[1])
    if ragged:
        visible &= torch.bucketize(i, segments, right=True) == torch.bucketize(j, segments, right=True)

    query, key = torch.empty(1, 1, rows, 1), torch.empty(1, 1, keys, 1)
    call = Call(
        query, key, key, (), 1.0, causal, segments=segments if ragged else None, first_row=first, band=band
    )
    for side, pairs in [("queries", visible), ("keys", visible.T)]:
        visits = torch.zeros(pairs.shape)
        for start, stop, begin, end, origin, segment, _ in (
            call.plan(side, 8, torch.int64).tiles[0, 0].tolist()
        ):
            visits[start:stop, begin:end] += 1
            assert 0 < stop - start <= 8
            assert pairs[start:stop, begin:end].any(0).all()
            assert origin == (segments[segment] if ragged else 0)
        assert (visits[pairs] == 1).all()
