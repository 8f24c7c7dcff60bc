"""Kernels that only some models or requests need, compiled apart and called by their address.

Each takes the addresses of an op and a tick, a unit of work, the address of scratch memory, and the
operand type. So nobody waits for the compiler to build what they will not run.
"""

from typing import Any

import numba
from numba.core import types

from callboard_runtime.backends.cpu.kernels.native import Element, Value, primitive


def compiled_address(function: Any, operand: Element) -> int:
    """Compile an `entry_point`, or load it, for `call_at`."""
    signature = (*[types.int64] * 4, numba.typeof(operand))
    function.compile(signature)
    compiled = function.overloads[signature]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@primitive(types.void)
def call_at(builder: Any, address: Value, *arguments: Value) -> None:
    convention, kinds = address.context.call_conv, [argument.kind for argument in arguments]
    function_type = convention.get_function_type(types.none, kinds)
    function = builder.inttoptr(address.integer(builder), function_type.as_pointer())
    convention.call_function(builder, function, types.none, kinds, [each.ir for each in arguments])
