"""Resamples a stream of blocks to 16 kHz, with no seam between them."""

import itertools
from collections.abc import Generator, Iterable

import av
import numpy as np

from .samples import SAMPLE_RATE, Block, Samples


def resampled(blocks: Iterable[tuple[int, Block]]) -> Generator[Block, None, None]:
    """Each block comes with its rate, which may change midway."""
    for rate, run in itertools.groupby(blocks, key=lambda block: block[0]):
        if rate == SAMPLE_RATE:
            yield from (block for _, block in run)
            continue
        resamplers, count = [Resampler(rate)], 0
        for _, block in run:
            if len(block) > len(resamplers):  # a side signal begins: silence brings it into the mix's phase
                resamplers.append(Resampler(rate))
                resamplers[1](np.zeros(min(count, rate + count % rate), np.float32))
            del resamplers[len(block) :]
            count += block.shape[1]
            yield np.stack([resample(row) for resample, row in zip(resamplers, block)])
        yield np.stack([resample(None) for resample in resamplers])


class Resampler:
    def __init__(self, rate: int) -> None:
        self.rate, self.resampler = rate, av.AudioResampler("flt", "mono", SAMPLE_RATE)

    def __call__(self, x: Samples | None) -> Samples:
        """None flushes it."""
        frame, pieces = None, [np.zeros(0, np.float32)]
        if x is not None and len(x):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(x)[None], "flt", "mono")
            frame.sample_rate = self.rate
        if frame or x is None:
            pieces += [out.to_ndarray()[0] for out in self.resampler.resample(frame)]
        return np.concatenate(pieces)
