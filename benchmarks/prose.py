"""Real text: Python's language reference, and then the docstrings of its standard modules."""

import ast
import functools
import random
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.workloads import Workload

_PASSAGE = "<passage>"
_QUOTING = [
    {"role": "system", "content": "You copy text."},
    {"role": "user", "content": f"Repeat this text exactly:\n\n{_PASSAGE}"},
]


def real_text() -> str:
    modules = sorted(Path(ast.__file__).parent.glob("[a-z]*.py"))
    docstrings = [ast.get_docstring(ast.parse(path.read_bytes())) or "" for path in modules]
    # Topics quote each other, and a repeated paragraph would flatter the model.
    paragraphs = (part for text in [*topics.values(), *docstrings] for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def prose_prompts(workload: Workload, model_folder: str, seed: int) -> list[list[int]]:
    """Passages cut to the workload's length, new for each workload and seed."""
    text, before, after = _tokenized(model_folder)
    if workload.text != "quotation":
        before = after = []
    length = workload.prompt_tokens - len(before) - len(after)
    starts = random.Random(f"{workload.name}/{seed}").sample(
        range(len(text) - length), workload.requests
    )
    return [before + text[start : start + length] + after for start in starts]


@functools.cache
def _tokenized(model_folder: str) -> list[list[int]]:
    """The text, and what goes before and after a passage to have it quoted."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    request = tokenizer.apply_chat_template(_QUOTING, add_generation_prompt=True, tokenize=False)
    parts = [real_text(), *request.split(_PASSAGE)]
    return tokenizer(parts, add_special_tokens=False, verbose=False).input_ids
