import dense_oracle as oracle
import encoding_suites as suites
import pytest
import torch
from dense_oracle import check, features


class TestShortestPath(suites.BuiltIn):
    make = staticmethod(oracle.shortest_path)

    @pytest.mark.parametrize("settings", [{"cap": 0}, {"cap": 40}], ids=str)
    def test_unusual_sizes(self, target, settings):
        check(target, *features((), 2, 150, 150), self.make(2, 150, 150, **settings))


@pytest.mark.parametrize("cap", [254, 520])
def test_far_and_unreachable_nodes_stay_distinct(native, cap):
    path = torch.stack([torch.arange(599), torch.arange(1, 600)])
    edges = torch.cat([path, path.flip(0), torch.tensor([[600], [601]])], 1)
    check(native, *features((), 1, 602, 602), oracle.shortest_path(1, 602, 602, cap=cap, edges=edges))


def test_table_wider_than_a_byte(fast):
    check(fast, *features((), 1, 70, 70), oracle.shortest_path(1, 70, 70, cap=300))
