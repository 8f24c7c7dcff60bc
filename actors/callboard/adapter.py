"""The handle of a loaded LoRA adapter."""

import attrs


@attrs.frozen(eq=False)
class Adapter:
    """What `Runtime.load_adapter` gives, and the option `adapter` takes.

    It stands for the weights as they were read, in the runtime that read them. Loading the same
    source again gives another adapter, which shares no cached page with this one.
    """

    name: str
    rank: int
    """The highest among its projections."""
