"""ScatterNet: fixed wavelet features of an image, which no data went into.

This is the scattering transform of Bruna and Mallat at two scales and eight angles, as Tramer and
Boneh use it for private learning. With Morlet wavelets psi and a Gaussian blur phi, each colour
channel x gives 81 channels, at a quarter of its height and width:

    order 0:  x * phi                                1 channel
    order 1:  |x * psi| * phi                       16: fine psi by angle, then coarse
    order 2:  ||x * fine psi| * coarse psi| * phi   64: by the first angle, then the second

The filters, the mirrored border and the order of the channels agree with Kymatio's. Released
models depend on `scatter` and `normalized_by_group`: a change needs a new format version.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.data import lazy
from dpshift.data.lazy import Inputs
from dpshift.privacy import noise
from dpshift.privacy.units import Units

ANGLES, STRIDE = 8, 4
# The order of each channel that one colour channel gives.
ORDERS = np.repeat([0, 1, 2], [1, 2 * ANGLES, ANGLES**2])
_BLUR_SIGMA = 1.6
_GROUPS = 27
# The usual size of a feature of each order, for pixels in [0, 1]. These are public: they were
# measured on the two photographs that come with scikit-learn.
_USUAL_SIZES = np.array([0.5, 0.02, 0.0025])
# In those units, the root mean square to which one image's means, and mean squares, are clipped.
_BOUNDS = (2.0, 8.0)
# The standard deviation that each order is given. At 1 for all, the many weak channels of order 2
# would take up most of a clipped gradient. These were chosen on training images of CIFAR-10.
_WEIGHTS = np.array([2, 1, 1 / 3])


@jax.jit
def scatter(images: jax.Array) -> jax.Array:
    """Maps (n, height, width, c) floats to (n, height // 4, width // 4, 81 c)."""
    n, height, width, colours = images.shape
    rows, columns = _axis(height), _axis(width)
    x = jnp.moveaxis(images, 3, 1).reshape(-1, 1, height, width)
    x = x[:, :, rows.source][..., columns.source]
    fine, coarse = (_wavelets(len(rows.source), len(columns.source), scale) for scale in (1, 2))

    def blurred(u: jax.Array, step: int) -> jax.Array:
        # Two small products are far cheaper than FFTs here, since few outputs are kept.
        matrices = rows.blur[step], columns.blur[step]
        return jnp.einsum("pchw,ah,bw->pcab", u, *matrices, precision="highest")

    spectrum = jnp.fft.fft2(x)
    first = _modulus(spectrum, fine, 1)
    parts = [
        blurred(x, 1),
        blurred(first, 1),
        blurred(_modulus(spectrum, coarse, 2), 2),
        blurred(_modulus(jnp.fft.fft2(first), coarse, 2), 2),
    ]
    found = jnp.concatenate(parts, axis=1)
    return jnp.moveaxis(found.reshape(n, colours * len(ORDERS), *found.shape[2:]), 1, 3)


def normalized_by_group(features: jax.Array) -> jax.Array:
    """GroupNorm: standardises each of 27 groups of an image's channels, by that image alone."""
    groups = features.reshape(len(features), -1, _GROUPS, features.shape[-1] // _GROUPS)
    mean, variance = groups.mean((1, 3), keepdims=True), groups.var((1, 3), keepdims=True)
    return ((groups - mean) / jnp.sqrt(variance + 1e-5)).reshape(features.shape)


def private_moments(
    key: jax.Array, features: Inputs, channels: int, units: Units, mu: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what to subtract from each channel, and what to divide it by. This is mu-GDP.

    They are its mean over all images, and its standard deviation over its order's weight.
    `features` are those of `scatter`, flattened. There are two noisy sums at equal cost: of each
    image's channel means, and of its mean squares.
    """
    usual, means, squares = np.resize(_USUAL_SIZES[ORDERS], channels), [], []
    for block in lazy.blocks(features):
        maps = block.reshape(len(block), -1, channels)
        means.append(maps.mean(axis=1) / usual)
        squares.append(np.square(maps).mean(axis=1) / usual**2)
    each = np.concatenate(means), np.concatenate(squares)
    share, bounds, moments = mu / np.sqrt(2), np.sqrt(channels) * np.array(_BOUNDS), []
    for part_key, values, bound in zip(jax.random.split(key), each, bounds, strict=True):
        values = np.where(np.isfinite(values), values / bound, 0)
        weights = units.counted(1) / np.maximum(np.linalg.norm(values, axis=1), 1)
        moments.append(noise.release(part_key, weights @ values, share) * bound / units.count)
    mean, square = moments
    # A variance below its own noise would blow the channel up.
    variance = np.maximum(square - mean**2, bounds[1] / (share * units.count))
    scale = np.sqrt(variance) / np.resize(_WEIGHTS[ORDERS], channels)
    return (mean * usual).astype(np.float32), (scale * usual).astype(np.float32)


def _modulus(spectrum: jax.Array, wavelets: np.ndarray, step: int) -> jax.Array:
    """|x * psi| at every `step`-th pixel, for each channel of x and each wavelet, from spectra."""
    height, width = (side // step for side in spectrum.shape[2:])
    # Subsampling adds up the tiles of a spectrum, which leaves a smaller one to invert.
    tiles = [
        np.s_[..., i * height : (i + 1) * height, j * width : (j + 1) * width]
        for i, j in np.ndindex(step, step)
    ]
    real, imaginary = (
        sum(part[:, :, None][tile] * (wavelets[tile] / step**2) for tile in tiles)
        for part in (spectrum.real, spectrum.imag)
    )
    z = jnp.fft.ifft2(jax.lax.complex(real, imaginary))
    return jnp.sqrt(z.real**2 + z.imag**2).reshape(len(z), -1, height, width)


class _Axis(NamedTuple):
    """How the transform treats an image's height, or its width.

    Attributes:
      source: for each place of the padded axis, the pixel that it mirrors.
      blur: by the step between its inputs, the matrix that blurs, subsamples and drops the border.
    """

    source: np.ndarray
    blur: dict[int, np.ndarray]


def _axis(length: int) -> _Axis:
    padded = (length // STRIDE + 2) * STRIDE
    before = (padded - length) // 2
    source = np.pad(np.arange(length), (before, padded - length - before), "reflect")
    gaussian = np.exp(-0.5 * (_offsets(padded) / _BLUR_SIGMA) ** 2).sum(axis=0)
    spectrum, blur = np.fft.fft(gaussian).real / (_BLUR_SIGMA * np.sqrt(2 * np.pi)), {}
    for step in (1, 2):
        size = padded // step  # a subsampled signal has only the lower frequencies
        kernel = np.fft.ifft(spectrum[np.fft.fftfreq(size, 1 / size).round().astype(int)]).real
        centres = np.arange(STRIDE, padded - STRIDE, STRIDE) // step
        blur[step] = kernel[(centres[:, None] - np.arange(size)) % size].astype(np.float32)
    return _Axis(source, blur)


def _offsets(length: int) -> np.ndarray:
    """Each place's distances from the origin of a circular axis, over a few turns."""
    return np.arange(-2 * length, 2 * length).reshape(4, length)


def _wavelets(height: int, width: int, scale: int) -> np.ndarray:
    """The spectra, which are real, of the Morlet wavelets at each angle."""
    angles = (np.pi * (ANGLES / 2 - 1 - np.arange(ANGLES)) / ANGLES).reshape(-1, 1, 1, 1, 1)
    down, right = _offsets(height)[:, :, None, None], _offsets(width)
    along = down * np.cos(angles) + right * np.sin(angles)
    across = right * np.cos(angles) - down * np.sin(angles)
    sigma, frequency, slant = 0.8 * scale, 0.75 * np.pi / scale, 4 / ANGLES
    envelope = np.exp(-(along**2 + (slant * across) ** 2) / (2 * sigma**2))
    envelope *= slant / (2 * np.pi * sigma**2)
    wave = np.fft.fft2((envelope * np.exp(1j * frequency * along)).sum(axis=(1, 3))).real
    bump = np.fft.fft2(envelope.sum(axis=(1, 3))).real
    # Taking away some of the envelope leaves a mean of zero.
    return (wave - bump * wave[:, :1, :1] / bump[:, :1, :1]).astype(np.float32)
