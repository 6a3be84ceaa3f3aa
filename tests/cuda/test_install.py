"""What the backend asks of CuPy, NVRTC and cuBLASLt, as far as it can be checked with no card."""

import struct

import pytest

from refimpl_backends.cuda import source


def test_a_kernel_must_be_given_each_of_its_arguments():
    pack, given = source.packer("activate", int), {"x": 64, "y": None, "size": 5, "width": 8}
    assert pack(**given) == struct.pack("PPqi0P", 64, 0, 5, 8)
    for name in given:
        with pytest.raises(TypeError, match=f"'{name}'"):
            pack(**{key: value for key, value in given.items() if key != name})
    with pytest.raises(TypeError, match="'height'"):
        pack(**given, height=1)
    with pytest.raises(struct.error):
        pack(**given | {"width": None})
