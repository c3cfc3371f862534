"""One attention call across the processes of a `torch.distributed` group."""

from sizegen.distributed._call import attention

__all__ = ["attention"]

attention.__module__ = __name__
