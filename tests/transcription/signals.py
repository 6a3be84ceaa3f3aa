"""Test audio: the synthesised clips, and seeded sounds that hold no speech. All are 16 kHz float32."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import soundfile

from refimpl.audio import Recording
from refimpl.transcription.chunks import Chunk

RATE = 16000
CLIPS = Path(__file__).parent.parent / "clips"
TEXTS = json.loads((CLIPS / "texts.json").read_text())
SENTENCES = ["garden", "letter", "river", "library", "window", "mountain"]


@cache
def clip(name):
    return soundfile.read(CLIPS / f"{name}.ogg", dtype="float32")[0]


def join(*parts):
    """A part is a clip's name, seconds of silence, or samples."""
    kinds = {str: clip, float: silence, int: silence, np.ndarray: np.asarray}
    return np.concatenate([kinds[type(part)](part) for part in parts]).astype(np.float32)


def words(*texts):
    return re.findall(r"\w+", " ".join(TEXTS.get(text, text) for text in texts).lower())


def level(x, decibels):
    return (x * 10 ** (decibels / 20) / np.sqrt(np.mean(np.square(x, dtype=float)))).astype(np.float32)


def mix(speech, sound, snr):
    """The sound is `snr` decibels below the speech, whose silences do not count."""
    loudness = 10 * np.log10(np.mean(speech[speech != 0] ** 2))
    return speech + level(sound(len(speech) / RATE + 1)[: len(speech)], loudness - snr)


def clock(seconds):
    return np.arange(int(seconds * RATE)) / RATE


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def hiss(seconds, slope=0.0, seed=0):
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(int(seconds * RATE)))
    return level(np.fft.irfft(spectrum / (20 + np.linspace(0, 8000, len(spectrum))) ** slope), -25)


def melody(seconds, beat=0.4, decay=4.0, partials=5, vibrato=0.0, chord=(0,), root=220, seed=0):
    rng, t = np.random.default_rng(seed), clock(beat)
    phase = 2 * np.pi * np.cumsum(1 + vibrato * np.sin(2 * np.pi * 5.5 * t)) / RATE
    envelope = np.exp(-decay * t) * np.minimum(1, np.minimum(t, beat - t) / 0.01)

    def note(step):
        pitches = [root * 2 ** ((step + above) / 12) for above in chord]
        return envelope * sum(np.sin(k * hz * phase) / k for hz in pitches for k in range(1, partials + 1))

    steps = rng.choice([0, 2, 4, 5, 7, 9, 11, 12], int(seconds / beat) + 2)
    return level(np.concatenate([note(step) for step in steps])[: int(seconds * RATE)], -20)


def drums(seconds):
    t, noise = clock(0.25), hiss(0.25) * 6
    kick = np.sin(2 * np.pi * (50 * t + 3 * (1 - np.exp(-30 * t)))) * np.exp(-14 * t)
    hat, snare = np.diff(noise, prepend=0) * np.exp(-70 * t) / 3, noise * np.exp(-22 * t)
    return level(np.resize(np.concatenate([kick, hat, snare, hat]), int(seconds * RATE)), -20)


def band(seconds):
    chords = melody(seconds, 2.0, 0.5, 6, chord=(0, 4, 7), root=130, seed=1)
    return level(chords + melody(seconds, 0.25, 6, root=440, seed=2) + drums(seconds), -18)


def chunk_of(*spans, p=1.0):
    """Speech in the given seconds."""
    speech = np.zeros(round(100 * spans[-1][1]) + 20)
    for start, stop in spans:
        speech[round(100 * start) : round(100 * stop)] = p
    frames = np.arange(len(speech))
    recording = Recording(np.zeros(160 * len(speech), "f"))
    return Chunk(recording, None, frames, speech, np.where(speech, -20.0, -80.0))
