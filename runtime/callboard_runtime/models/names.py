"""The names that a text model's tensors go by inside multimodal checkpoints and adapters."""

import re

_NOT_TEXT = re.compile(r"(base_model\.|model\.)*(visual|vision_tower|multi_modal_projector|mtp)\.")
_WRAPPED = re.compile(
    r"(?:base_model\.|model\.|language_model\.|_orig_mod\.|module\.)*"
    r"((layers|embed_tokens|norm|lm_head)\..*)"
)


def text_name(stored: str) -> str | None:
    """A tensor's name in a plain causal LM. None if it serves images or multi-token prediction."""
    if _NOT_TEXT.match(stored):
        return None
    if match := _WRAPPED.fullmatch(stored):
        return match[1] if match[2] == "lm_head" else f"model.{match[1]}"
    return stored
