"""The two 8-bit types. The standard has no fp8, so an E4M3 number is kept as its bits, in a uint8."""

from .arrays import Array, ArrayModule


def to_e4m3(xp: ArrayModule, x: Array) -> Array:
    """A sign, 4 bits of exponent and 3 of mantissa. Ties round to even, and large values stop at 448."""
    size = xp.minimum(xp.abs(x), 448.0)
    exponent = xp.floor(xp.log2(xp.maximum(size, 2.0**-6)))  # below that, numbers are evenly spaced
    bits = 8 * (exponent + 6) + xp.round(size * 2.0 ** (3 - exponent))
    return xp.astype(xp.where(x < 0, bits + 128, bits), xp.uint8)


def from_e4m3(xp: ArrayModule, bits: Array) -> Array:
    bits = xp.astype(bits, xp.float32)
    exponent = xp.maximum(xp.floor(bits % 128 / 8) - 7, -6.0)
    size = (bits % 128 - 8 * (exponent + 6)) * 2.0 ** (exponent - 3)
    return xp.where(bits < 128, size, -size)


def quantize(xp: ArrayModule, x: Array, dtype: str = "int8") -> tuple[Array, Array]:  # [N,D] -> [N,D], [N]
    """int8 or fp8 values, and a scale for each row that makes its largest value the type's largest."""
    x = xp.astype(x, xp.float32)
    scale = xp.maximum(xp.max(xp.abs(x), axis=-1), 1e-30) / (448 if dtype == "fp8" else 127)
    x = x / scale[:, None]
    return to_e4m3(xp, x) if dtype == "fp8" else xp.astype(xp.round(x), xp.int8), scale
