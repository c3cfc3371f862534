"""Gives a call with no encoding to torch's flash kernel, where that is as fast and keeps this op's promises.

Torch's other path stores all L x S weights, so these conditions must imply that it picks the flash kernel.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sizegen._attention import torch_node
from sizegen._attention.arguments import Request, has_own_options
from sizegen._modes import constant_when_compiled

_MAX_CUDA_HEAD_SIZE = 192  # some GPUs cannot train larger ones
_MAX_CUDA_GRID = 65_535

# Where the C++ kernels win; bench/test_drop_in.py measures both sides of these limits.
_MIN_OWN_LENGTH = 128
_MAX_OWN_HEAD_SIZE = 64
_MIN_OWN_PAIRS = 2**22
_MIN_OWN_HALF_PAIRS = 2**15


def suits(request: Request) -> bool:
    """Of a request that is `normalised`."""
    if request.backend != "auto" or request.bias is not None or has_own_options(request):
        return False
    query, key, value, mask, dropout, causal, scale = request[:7]
    shape = query.shape
    keys, value_size = value.shape[-2:]
    suits_flash = (
        query.dtype != torch.float64
        and shape[-1] == value_size
        and query.numel() > 0
        and keys > 0
        and query.stride()[-1] == key.stride()[-1] == value.stride()[-1] == 1
        and (scale is None or 0 < scale < math.inf)  # torch scales after hiding pairs with -inf
        and _flash_is_enabled()
    )
    if not suits_flash:
        return False
    if not query.is_cpu:
        return query.is_cuda and mask is None and _suits_cuda(query, key, value, dropout, causal)
    if dropout > 0 or not _torch_is_faster(query, key, value, shape[-2], keys, value_size):
        return False
    return mask is None or (not causal and _suits_cpu_mask(mask, query, key, value))


def attend(request: Request) -> Tensor:
    query, key, value, mask, dropout, causal, scale = request[:7]
    shape, key_heads = query.shape, value.shape[-3]
    if len(shape) != 4:
        query, key, value = (tensor.reshape(-1, *tensor.shape[-3:]) for tensor in (query, key, value))
        mask = None if mask is None else mask[None]
    grouping = {"enable_gqa": True} if key_heads != shape[-3] else {}
    output = scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, **grouping)
    if dropout == 0:
        torch_node.watch(output, mask, causal, scale)
    return output if len(shape) == 4 else output.reshape(shape)


def _suits_cpu_mask(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.dim() > 4 or mask.requires_grad:
        return False
    if mask.dtype == torch.bool:
        # Torch makes a float copy, which should be no larger than the keys.
        return mask.shape[-2] == 1 or (not torch.compiler.is_compiling() and mask.numel() <= key.numel())
    # Its backward pass is wrong for a row of finfo.min, and it copies a mask whose rows have gaps.
    return mask.dtype == query.dtype and mask.stride(-1) == 1 and not _trains(query, key, value)


def _torch_is_faster(query: Tensor, key: Tensor, value: Tensor, rows: int, keys: int, size: int) -> bool:
    half = query.dtype != torch.float32
    if half and _cpu_multiplies(query.dtype):
        return True
    if torch.compiler.is_compiling():  # a test of the lengths would compile the model once for each outcome
        return not half
    short = rows < _MIN_OWN_LENGTH or keys < _MIN_OWN_LENGTH
    pairs = query.numel() // size * keys
    if not half:
        return short or size > _MAX_OWN_HEAD_SIZE or pairs < _MIN_OWN_PAIRS
    # Without such products, torch's backward pass is several times slower than in float32.
    wide = size > 2 * _MAX_OWN_HEAD_SIZE
    return pairs < _MIN_OWN_HALF_PAIRS or ((short or wide) and not _trains(query, key, value))


def _suits_cuda(query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool) -> bool:
    return (
        query.shape[-1] <= _MAX_CUDA_HEAD_SIZE
        and math.prod(query.shape[:-2]) <= _MAX_CUDA_GRID
        and dropout < 1
        and (not causal or query.shape[-2] == key.shape[-2])
        and _gpu_has_flash(query.device, query.dtype)
        and all(_rows_are_aligned(tensor) for tensor in (query, key, value))
    )


def _rows_are_aligned(tensor: Tensor) -> bool:
    """The GPU kernel reads eight numbers at a time, and nothing checks that it may."""
    if not torch.compiler.is_compiling() and tensor.storage_offset() % 8 != 0:
        return False
    return all(stride % 8 == 0 for stride in tensor.stride()[:-1])


def _trains(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)


@constant_when_compiled
def _flash_is_enabled() -> bool:
    return torch.backends.cuda.flash_sdp_enabled()  # despite its name, this governs the CPU too


@constant_when_compiled
def _gpu_has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return _ask_gpu(device, dtype)


@functools.cache
def _ask_gpu(device: torch.device, dtype: torch.dtype) -> bool:
    sample = torch.empty(1, 1, 2, _MAX_CUDA_HEAD_SIZE, device=device, dtype=dtype, requires_grad=True)
    parameters = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.1, True, False)
    return torch.backends.cuda.can_use_flash_attention(parameters)


@constant_when_compiled
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has products in that half type, which torch uses and the C++ kernels do not."""
    return dtype in _native_half_types()


@functools.cache
def _native_half_types() -> list[torch.dtype]:
    features = {
        torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
        torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
    }
    present = torch.cpu.get_capabilities()
    return [dtype for dtype, names in features.items() if any(present.get(name) for name in names)]
