"""Runs the models of Hugging Face transformers on `sizegen.attention`. It needs the `hf` extra."""

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="sizegen"` work in transformers. A second call changes nothing.

    Models with any other implementation behave as before.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "sizegen.hf needs transformers; `pip install '.[hf]'` in sizegen's folder adds it"
        ) from error

    from sizegen.hf import _layer, _masks, _models

    if _models.NAME not in AttentionInterface():
        _models.adapt()
    AttentionInterface.register(_models.NAME, _layer.attend)
    AttentionMaskInterface.register(_models.NAME, _masks.make)
