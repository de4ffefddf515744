"""Another library's CUDA arrays, on the stand-in driver. Its streams defer their work, so a missing wait shows."""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rest", c_uint64 * 4),
    ]


def check_xla_handler(call, made, count, upload, stream, x, y):
    """It only enqueues, on XLA's stream, and gives back the workspace that it has from XLA."""
    from keopsc import Reduction, _engine, _native

    include = os.path.join(importlib.util.find_spec("jaxlib").submodule_search_locations[0], "include")
    with tempfile.TemporaryDirectory() as folder:
        source, library = os.path.join(os.path.dirname(__file__), "xla_cuda.c"), os.path.join(folder, "xla.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-I", include, source, "-o", library], check=True)
        xla = ctypes.CDLL(library)
    xla.call.restype, ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_char_p, c_void_p
    routine = Reduction("SqDist(x,y)", "KMin_ArgKMin", k=2, i="x", j="y")._routine(("x", "y"))
    capsule = _native.xla_handlers(lambda text, gpu: (routine.native, _engine.resolve(None, gpu)))[1]
    handler = c_void_p(ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), None))
    pool, held, memory = (
        made("cuMemAlloc_v2", c_size_t(1 << 24)).value,
        [],
        ctypes.CFUNCTYPE(c_void_p, c_size_t, c_void_p),
    )
    sizes = []

    def allocate(size, _):
        sizes.append(-(-size // 256) * 256)
        held.append(pool + sum(sizes[:-1]))
        return held[-1]

    def run(allocate):
        values, indices = np.zeros((len(x), 2), np.float32), np.zeros((len(x), 2, 2), np.int32)
        arrays = [x, y[::-1].copy(), values, indices]
        addresses = [upload(array).memory for array in arrays]
        dims, waits = np.array([(*array.shape, 0)[:3] for array in arrays], np.int64), count("waits")
        callbacks = memory(allocate), memory(lambda _, address: held.remove(address))
        error = xla.call(handler, b"", (c_void_p * 4)(*addresses), c_void_p(dims.ctypes.data), stream, *callbacks)
        waits = count("waits") - waits
        for array, address in zip(arrays[2:], addresses[2:], strict=True):
            pinned = made("cuMemHostAlloc", c_size_t(array.nbytes), 0)
            call("cuMemcpyDtoHAsync_v2", pinned, address, c_size_t(array.nbytes), stream)
            call("cuStreamSynchronize", stream)
            ctypes.memmove(array.ctypes.data, pinned, array.nbytes)
        return error, waits, values, indices[..., 0]

    run(allocate)
    error, waits, values, indices = run(allocate)
    squares = ((x[:, None] - y[::-1]) ** 2).sum(-1)
    assert error is None and waits == 0 and sizes and not held
    assert (values == np.sort(squares)[:, :2]).all() and (indices == squares.argsort(kind="stable")[:, :2]).all()
    assert b"memory" in run(lambda size, _: None)[0]


def check(path):
    driver = ctypes.CDLL(path)
    from keopsc import DeviceArray, Reduction

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    def made(name, *arguments):
        handle = c_void_p()
        call(name, byref(handle), *arguments)
        return handle

    call("cuInit", 0)
    context = made("cuDevicePrimaryCtxRetain", 0)
    call("cuCtxSetCurrent", context)
    own_stream = made("cuStreamCreate", 1)

    class Guest:
        """Its values are still on their way when it is handed over."""

        def __init__(self, values):
            size = c_size_t(values.nbytes)
            self.memory, pinned = made("cuMemAlloc_v2", size), made("cuMemHostAlloc", size, 0)
            ctypes.memmove(pinned, values.ctypes.data, size.value)
            call("cuMemcpyHtoDAsync_v2", self.memory, pinned, size, own_stream)
            self.shape = (ctypes.c_int64 * values.ndim)(*values.shape)
            self.tensor = Tensor(self.memory.value, (2, 0), values.ndim, (2, 32, 1, 0), self.shape)

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            event = made("cuEventCreate", 2)
            call("cuEventRecord", event, own_stream)
            call("cuStreamWaitEvent", c_void_p(stream), event, 0)
            ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
            return ctypes.pythonapi.PyCapsule_New(byref(self.tensor), b"dltensor", None)

    class Lender:
        """The same, through CUDA's array interface alone, as Numba's arrays are."""

        def __init__(self, values, **entries):
            self.guest = Guest(values)
            data = (self.guest.memory.value, False)
            common = {"version": 3, "shape": values.shape, "typestr": "<f4", "data": data, "stream": own_stream.value}
            self.__cuda_array_interface__ = common | entries

    # From its very first call on, keopsc leaves the thread's context as it found it.
    call("cuCtxSetCurrent", None)
    Reduction("x*y", i="x", j="y")(x=np.ones(1), y=np.ones(1), engine="cuda")
    assert made("cuCtxGetCurrent").value is None
    call("cuCtxSetCurrent", context)

    x, y = (np.arange(2 * count, dtype=np.float32).reshape(-1, 2) for count in (3, 5))
    product, expected = Reduction("(x|y)*y", i="x", j="y"), x @ y.T @ y
    found = product(x=Guest(x), y=Guest(y))
    assert isinstance(found, DeviceArray) and (found.numpy() == expected).all()
    assert (product(x=found, y=Guest(y)).numpy() == expected @ y.T @ y).all()
    product(x=Guest(2 * x), y=Guest(y), out=found)
    assert (found.numpy() == 2 * expected).all()
    assert (product(x=x, y=y, engine="cuda") == expected).all()
    assert made("cuCtxGetCurrent").value == context.value
    with pytest.raises(ValueError, match="`y` is on the host, and `x` is on GPU 0"):
        product(x=Guest(x), y=y)

    # Integers are copied to the host once their own stream has made them, and listed pairs are gathered on the GPU.
    kinds, table = Lender(np.int32([1, 0, 1, 1, 0]), typestr="<i4"), Guest(np.float32([2, 3]))
    listed = Reduction("Lookup(T,k,1)*y", j="y k")(y=Guest(y), k=kinds, T=table, pairs=[[4, 0], [-1, 2]])
    assert listed.numpy().tolist() == [[16, 21], [12, 15]]

    def count(name):
        driver.stand_in_counter.restype = c_uint64
        return driver.stand_in_counter(name.encode())

    # Arrays that name their stream are not waited for, and nor are keopsc's own. Indices stay on the GPU too.
    nearest, lent = Reduction("SqDist(x,y)", "ArgMin", i="x", j="y"), [Lender(x), Lender(y[::-1].copy())]
    indices = nearest(x=lent[0], y=lent[1])
    assert indices.dtype == "int64" and indices.numpy().tolist() == [[4], [3], [2]]
    waits, target = count("waits"), Lender(np.zeros_like(x))
    product(x=lent[0], y=lent[1], out=target)
    product(x=target, y=lent[1], out=found)
    again = product(x=found, y=found)
    assert count("waits") == waits
    twice = expected @ y.T @ y
    assert (found.numpy() == twice).all() and np.allclose(again.numpy(), twice @ twice.T @ twice, rtol=1e-6)
    # Once another library has a result, a write to it has ended when its call returns.
    assert found.__cuda_array_interface__["shape"] == x.shape
    waits = count("waits")
    product(x=lent[0], y=lent[1], out=found)
    assert count("waits") > waits

    transposed = Lender(y.T.copy(), shape=y.shape, strides=(4, 4 * len(y)))
    assert (product(x=Lender(x), y=transposed).numpy() == expected).all()
    for entries, message in [
        ({"mask": 1}, "masked"),
        ({"stream": 0}, "stream 0"),
        ({"strides": (8, 3)}, "whole elements"),
        ({"data": (x.ctypes.data, False)}, "on no GPU"),
        ({"shape": None}, "no valid `shape`"),
    ]:
        with pytest.raises(ValueError, match=message):
            product(x=Lender(x, **entries), y=Lender(y))

    check_xla_handler(call, made, count, Guest, own_stream, x, y)

    if (child := os.fork()) == 0:
        with pytest.raises(RuntimeError, match="fork"):
            product(x=x, y=y, engine="cuda")
        os._exit(int((product(x=x, y=y) != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif("KEOPSC_STAND_IN" not in os.environ, reason="KEOPSC_STAND_IN does not name the stand-in driver")
def test_cuda_arrays_pass_in_place_and_in_order(program):
    assert program(None, __file__, os.environ["KEOPSC_STAND_IN"]) == "right\n"


if __name__ == "__main__":
    check(sys.argv[1])
    sys.stdout.write("right\n")
