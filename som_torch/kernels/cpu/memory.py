"""New arrays inside kernels.

They start on a cache line, because a load that straddles two costs double. NumPy's functions do
not promise that, and numba compiles them anew for each type and shape.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from som_torch.kernels.cpu.launch import intrinsic

LINE = 64
"""Bytes in a cache line."""


def _allocator(zeroed: bool) -> Any:
    @intrinsic
    def allocate(_: Any, shape: Any, dtype: Any) -> Any:
        several = isinstance(shape, types.BaseTuple)
        kinds = list(shape) if several else [shape]
        result = types.Array(dtype.dtype, len(kinds), "C")

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0]) if several else arguments[:1]
            sizes = [
                context.cast(builder, *each, types.intp) for each in zip(values, kinds, strict=True)
            ]
            item = context.get_data_type(result.dtype)
            strides = [cgutils.intp_t(context.get_abi_sizeof(item))]
            for size in reversed(sizes):
                strides.insert(0, builder.mul(strides[0], size))
            owner = context.nrt.meminfo_alloc_aligned(builder, strides[0], LINE)
            data = context.nrt.meminfo_data(builder, owner)
            if zeroed:
                cgutils.memset(builder, data, strides[0], 0)
            array, data = (
                context.make_array(result)(context, builder),
                builder.bitcast(data, item.as_pointer()),
            )
            return populate_array(array, data, sizes, strides[1:], strides[-1], owner)._getvalue()

        return result(shape, dtype), emit

    return allocate


empty, zeros = _allocator(zeroed=False), _allocator(zeroed=True)
"""As in NumPy, but the dtype must be given."""
