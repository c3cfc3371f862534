import torch

from sizegen._graph.memory import empty, recycling

SHAPE = (1024, 4096)


def test_only_freed_buffers_are_used_again():
    with recycling():
        first = empty(SHAPE, torch.uint8)
        address, view = first.data_ptr(), first[5:]
        del first
        second = empty(SHAPE, torch.uint8)
        assert second.data_ptr() != address
        del view
        assert empty(SHAPE, torch.uint8).data_ptr() == address
        assert empty(SHAPE, torch.float32).fill_(1).sum() == 1024 * 4096


def test_a_buffer_outlives_the_recycling():
    with recycling():
        kept = empty(SHAPE, torch.uint8).fill_(1)
    empty(SHAPE, torch.uint8).fill_(2)
    assert kept.max() == 1
