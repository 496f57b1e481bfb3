import hashlib
import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from support import read_tensor

from ireefleet_jobs.tensors.literals import parse_values, show_values
from ireefleet_jobs.tensors.sources import drawn
from ireefleet_jobs.tensors.types import TensorType


def load(text, content=b""):
    source = read_tensor(text, lambda path: ("digest", io.BytesIO(content)))
    return source.load(lambda digest: io.BytesIO(content))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    ["2x2xi32=1 2 3 4", "2x2xi32=[1 2][3 4]", "2x2xi32=[[1, 2], [3, 4]]", " 2X2xSI32 = 1,2,3,4"],
)
def test_spellings_of_one_tensor_agree(text):
    assert load(text).tolist() == [[1, 2], [3, 4]]


def test_spellings_of_iree_run_module_are_read():
    assert load("3xi1=01 00 00").tolist() == [True, False, False]
    assert load("3xf32=2").tolist() == [2, 2, 2]
    assert load("0x2xf32=").shape == (0, 2)
    assert load("1xi64=9007199254740993").tolist() == [9007199254740993]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3xf32=1 2", "holds 3 values, but 2"),
        ("2xi8=1 300", "300 does not fit in i8"),
        ("1xui8=-1", "does not fit in ui8"),
        ("1xf16=1e10", "does not fit in f16"),
        ("2xi32=1.5 2", "not an integer"),
        ("4xf32=1,5 2,5", "decimal mark"),
        ("2x3xf32=[1 2][3 4][5 6]", "a row of 2x3xf32 has 3 values"),
        ("2xf33=1", "Did you mean 'f32'"),
        ("?xf32=1", "dynamic size"),
        ("99999999x99999999xf32=1", "over the limit"),
        ("data.npy", "not a tensor"),
        ("@data.bin", "does not say what it holds"),
        ("2xf32=@data.bin", "has 0 bytes, but 2xf32 takes 8"),
    ],
)
def test_a_doubtful_tensor_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        load(text)


@given(arrays.arrays("f4", arrays.array_shapes(min_dims=0, min_side=0)))
def test_printed_values_read_back_exactly(array):
    np.testing.assert_array_equal(parse_values(TensorType.of(array), show_values(array)), array)


def test_byte_order_and_memory_order_of_a_npy_do_not_change_its_values():
    array = np.arange(6, dtype="f4").reshape(2, 3)
    read = load("@x.npy", npy(np.asfortranarray(array.astype(">f4"))))
    assert read.dtype == array.dtype
    assert np.ascontiguousarray(read).tobytes() == array.tobytes()


def test_pickled_and_truncated_npy_files_are_refused():
    with pytest.raises(ValueError, match="pickled"):
        load("@x.npy", npy(np.array([{}], dtype=object)))
    with pytest.raises(ValueError, match="truncated"):
        load("@x.npy", npy(np.zeros(100))[:-1])


def test_random_values_follow_the_seed_and_stay_in_range():
    type = TensorType.parse("1000xi32")
    first, again, other = (drawn(type, seed, -3, 4).load(None) for seed in (1, 1, 2))
    assert set(first.tolist()) == set(range(-3, 4))
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize(
    ("type", "digest"),
    [
        ("600000xi8", "f3617563384459f5"),
        ("600000xf32", "b9c124e1a9f298cc"),
        ("300000xcomplex<f32>", "b9c124e1a9f298cc"),
    ],
)
def test_a_seed_gives_the_values_that_it_gave_in_the_first_release(type, digest):
    values = drawn(TensorType.parse(type), 7).load(None)
    assert hashlib.sha256(values.tobytes()).hexdigest().startswith(digest)


def test_drawing_takes_little_more_memory_than_the_tensor():
    source = drawn(TensorType.parse(f"{64 << 20}xi8"), 1)
    tracemalloc.start()
    try:
        size, (_, peak) = source.load(None).nbytes, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size <= peak < 1.2 * size


def npz(array):
    np.savez_compressed(file := io.BytesIO(), x=array)
    return file.getvalue()


def pb(array):
    from onnx import numpy_helper

    return numpy_helper.from_array(array, "x").SerializeToString()


@pytest.mark.parametrize(
    ("text", "save"),
    [
        ("@x.npy", npy),
        ("@x.npy", lambda array: npy(np.asfortranarray(array.astype(">f4")))),
        ("@x.npz:x", npz),
        ("@x.pb", pb),
        ("5x900000xf32=@x.bin", np.ndarray.tobytes),
    ],
)
def test_a_large_file_gives_its_type_and_its_values_in_pieces(text, save):
    array = (np.arange(4_500_000) % 251).astype("f4").reshape(5, -1)
    content = save(array)
    source = read_tensor(text, lambda path: ("digest", io.BytesIO(content)))
    pieces = list(source.chunks(lambda digest: io.BytesIO(content)))
    assert (str(source.type), len(pieces) > 10) == ("5x900000xf32", True)
    np.testing.assert_array_equal(np.concatenate(pieces), array.ravel())
