"""The one check of integer arguments."""

import numpy as np
import pytest
import torch

from sizegen._checks import require_count


@pytest.mark.parametrize("value", [3, np.uint8(3), np.array(3), torch.tensor(3)], ids=repr)
def test_any_kind_of_integer_becomes_an_int(value):
    count = require_count("depth", value, 3, 3)
    assert (type(count), count) == (int, 3)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (2.0, TypeError, "depth must be an integer, not 2.0"),
        (torch.tensor(2.5), TypeError, "depth must be an integer"),
        (0, ValueError, "depth must be at least 1, not 0"),
        (2**63, ValueError, "depth must be at most 1,000,000,000,000,000"),
    ],
)
def test_errors_name_the_argument(value, error, message):
    with pytest.raises(error, match=message):
        require_count("depth", value)


def test_a_flag_counts_with_a_warning():
    with pytest.warns(UserWarning, match="depth is an integer, not a flag"):
        assert require_count("depth", True) == 1
