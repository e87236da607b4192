import numpy as np

from tests.devices import cpu_device


def assert_same_bits(actual, expected):
    """Bit for bit, except that processors differ in the sign and payload of a NaN."""
    pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
    for index, (got, wanted) in enumerate(pairs):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"output {index}"
        np.testing.assert_array_equal(got, wanted, err_msg=f"output {index}")
        if got.dtype.kind == "f":
            assert np.array_equal(np.signbit(got[got == 0]), np.signbit(wanted[wanted == 0])), f"output {index}"


def assert_matches_cpu(device, function, *args, **kwargs):
    expected = cpu_device().run(function, *args, **kwargs)
    assert_same_bits(device.run(function, *args, **kwargs), expected)
    return expected
