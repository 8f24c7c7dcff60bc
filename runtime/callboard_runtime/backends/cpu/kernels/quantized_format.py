"""Where everything lies in a quantised matmul's memory. `models.layout` has the arithmetic.

A strip is a run of *spans* of 32 or 256 inputs. Each has its 16 columns side by side, first in
float16s and then in lines of 16 words:

    | scales | offsets | sub-scales | sub-offsets | block 0 | block 1 | ...
      32 B     32 B      4 int8s in each word

A block of 32 inputs has its low plane and then its high one, with 4 codes at each shift of a word.

With several tiles, a *slab* of 256 inputs is first unpacked into the L1 cache. There a span has a
line of 16 words for its scales, for each group's sub-scales and offsets, and for each 4 inputs:

    | scales | sub-scales of each group | offsets of each group | codes, a byte for each |

Activations are quantised to int8, with a scale for each block, and lie as [slab][row]:

    | 256 values | scale of each block | start of each group | total of each group |

A group's sums begin at its *start*, which stands for the weights' zero. Its *total* is the sum of
its values times their scale, which the weights' offsets are multiplied with.

One scale for a whole span would be a little quicker, but an outlier would coarsen 256 values. That
costs SmolLM2-1.7B 2% of its perplexity.
"""

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels.emitting import CACHE_LINE
from callboard_runtime.backends.cpu.kernels.float_tiles import STRIP
from callboard_runtime.backends.cpu.kernels.isa import ISA, ByteDot
from callboard_runtime.backends.cpu.kernels.records import Precision
from callboard_runtime.models.layout import BLOCK, Layout

SLAB = 256
LARGEST_VALUE = 127
_LARGEST_INT16 = 2**15 - 1


@attrs.frozen
class QuantizedFormat:
    """What the quantised kernels are compiled for. Places count bytes."""

    layout: Layout
    precision: Precision

    @property
    def operand(self) -> np.dtype[np.generic]:
        return self.precision.operand

    @property
    def span(self) -> int:
        return self.layout.span

    @property
    def group(self) -> int:
        return self.layout.group

    @property
    def groups(self) -> int:
        """In a span."""
        return self.span // self.group

    @property
    def has_sub_scales(self) -> bool:
        return self.layout.has_steps

    @property
    def has_offsets(self) -> bool:
        return self.layout.has_offsets

    # A packed span of a strip

    @property
    def halves(self) -> int:
        return 1 + self.has_offsets

    @property
    def sub_scale_words(self) -> int:
        return -(-self.groups // 4) if self.has_sub_scales else 0

    @property
    def sub_scales_at(self) -> int:
        return self.halves * 2 * STRIP

    @property
    def sub_offsets_at(self) -> int:
        return self.sub_scales_at + self.sub_scale_words * CACHE_LINE

    @property
    def codes_at(self) -> int:
        return self.sub_offsets_at + self.has_offsets * self.sub_scale_words * CACHE_LINE

    @property
    def span_bytes(self) -> int:
        return self.codes_at + self.layout.bits * self.span * STRIP // 8

    # An unpacked one

    @property
    def is_worth_unpacking(self) -> bool:
        return self.layout.bits < 8 or self.has_sub_scales

    @property
    def unpacked_offsets_at(self) -> int:
        return (1 + self.has_sub_scales * self.groups) * CACHE_LINE

    @property
    def unpacked_codes_at(self) -> int:
        return self.unpacked_offsets_at + self.has_offsets * self.groups * CACHE_LINE

    @property
    def unpacked_span_bytes(self) -> int:
        return self.unpacked_codes_at + self.span * STRIP

    # A slab of one row's activations

    @property
    def starts_at(self) -> int:
        return SLAB + 4 * (SLAB // BLOCK)

    @property
    def totals_at(self) -> int:
        return self.starts_at + bool(self.zero) * 4 * (SLAB // self.group)

    @property
    def row_bytes(self) -> int:
        return -(-(self.totals_at + self.has_offsets * 4 * (SLAB // self.group)) // 32) * 32

    # What the instruction set's dot product asks for

    @property
    def code_bias(self) -> int:
        """What is taken from each code, where the dot product reads bytes as signed."""
        return 128 if self.layout.bits == 8 and ISA.byte_dot in (ByteDot.SDOT, ByteDot.SMMLA) else 0

    @property
    def zero(self) -> int:
        return self.layout.zero - self.code_bias

    @property
    def limits_pairs(self) -> bool:
        """Whether two neighbouring values must also add up to no more than about one may be.

        `vpmaddubsw` saturates where two products exceed 16 bits, and 255 * 128 just does not.
        """
        largest_pair = (2**self.layout.bits - 1) * 2 * LARGEST_VALUE
        return ISA.byte_dot is ByteDot.MADDUBS and largest_pair > _LARGEST_INT16

    @property
    def narrow_steps(self) -> int:
        """How many steps of `vpmaddubsw` are summed in 16 bits before widening, or 0 for none.

        Those additions wrap, so only their result has to fit, and in that the zero is taken off.
        """
        if ISA.byte_dot is not ByteDot.MADDUBS:
            return 0
        largest_weight = max(self.zero, 2**self.layout.bits - 1 - self.zero)
        fitting, steps = _LARGEST_INT16 // (largest_weight * 2 * LARGEST_VALUE), self.group // 4
        if fitting >= steps:
            return steps
        # Half a group has no start of its own.
        return steps // 2 if fitting >= steps // 2 and not self.zero else 0
