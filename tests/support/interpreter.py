"""Triton's interpreter, without the costs that take most of its time."""

import dataclasses
import functools

import numpy


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # It works out overflow checks for every integer operation, and then ignores them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # NumPy has no fast integer matmul, and its float32 one, unlike a GPU's, may order a sum by the
    # row's place in the tile. Row by row it cannot, and BLAS wakes no threads. Integers stay exact.
    def dot(left, right, sums, *_):
        wide = numpy.float32 if sums.data.dtype == numpy.float32 else numpy.float64
        rows, matrix = (numpy.ascontiguousarray(side.data, wide) for side in (left, right))
        product = (rows[:, None] @ matrix)[:, 0].astype(sums.data.dtype)
        return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)

    builder.create_dot = dot

    # It patches the whole language again for every function that a kernel calls.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
