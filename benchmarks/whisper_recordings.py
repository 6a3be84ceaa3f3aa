"""Builds the long recordings that whisper_accuracy.py scores, in two halves that share no material.

    python benchmarks/whisper_recordings.py SPEECH ROOT FOLDER

SPEECH holds librispeech/ with its manifest.tsv, and conversation/: AMI excerpts with their speech.rttm in
meetings/, and spontaneous.flac with its TextGrid, which is the one file that both halves get.
ROOT is where these Debian packages are installed (/) or unpacked: asterisk-moh-opsound-g722, and
asterisk-core-sounds-L with its -g722 and -wav for L in en, es, fr, it and ru.
FOLDER gets tune/ and test/, each with 16 kHz files and a manifest.json.
"""

import csv
import gzip
import json
import re
import sys
import zlib
from itertools import chain
from pathlib import Path

import av
import numpy as np
import soundfile

RATE = 16000
DRAWS = 3  # of each long recording; where the cuts and the noise fall moves its errors by a tenth
VOICES = {"en": "en_US_f_Allison", "es": "es_MX_f_Allison", "fr": "fr_CA_f_June", "it": "it_IT_m_Carlo"}
VOICES["ru"] = "ru_RU_f_IvrvoiceRU"


def read(path):
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(str(path)) as file:
        frames = [out for frame in [*file.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def levelled(samples, decibels):
    return samples * 10 ** (decibels / 20) / samples.std()


class Material:
    """One half's utterances, as (samples, text, language), and its room sound and music."""

    def __init__(self, speech, root, half):
        self.root, self.half, self.random = root, half, np.random.default_rng(half)
        with (speech / "librispeech/manifest.tsv").open() as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        speakers = sorted({row["file"].split("-")[0] for row in rows})[half::2]
        rows = [row for row in rows if row["file"].split("-")[0] in speakers]
        self.books = [(read(speech / "librispeech" / row["file"]), row["text"], "en") for row in rows]
        tunes = sorted((root / "usr/share/asterisk/moh").glob("*.g722"))[1 - half :: 2]
        self.music = np.concatenate([read(path)[5 * RATE : 95 * RATE] for path in tunes])
        folder = speech / "conversation/meetings"
        turns = [line.split() for line in (folder / "speech.rttm").read_text().splitlines()]
        self.meetings = {
            path: [(float(t[3]), float(t[3]) + float(t[4])) for t in turns if t[1] == path.stem]
            for path in sorted(folder.glob("*.opus"))[1 - half :: 2]
        }
        self.room = np.concatenate([without(read(path), spans) for path, spans in self.meetings.items()])

    def prompts(self, language, suffix, fewest, most=60):
        """In random order, each text once. A prompt's half follows from its name."""
        listing = self.root / f"usr/share/doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
        lines = re.findall(r"^([\w/-]+): *(.+)$", gzip.decompress(listing.read_bytes()).decode(), re.M)
        plain = {text: name for name, text in lines if re.fullmatch(r"([^\W\d]|[ .,'?!-])+", text)}
        for text, name in self.random.permutation(list(plain.items())).tolist():
            path = self.root / "usr/share/asterisk/sounds" / VOICES[language] / (name + suffix)
            wanted = zlib.crc32(name.encode()) % 2 == self.half and fewest <= len(text.split()) <= most
            if wanted and path.exists() and not name.startswith(("letters", "silence")):
                yield read(path), text, language

    def shuffled(self, utterances):
        return [utterances[i] for i in self.random.permutation(len(utterances))]

    def excerpt(self, sound, length, decibels):
        start = self.random.integers(len(sound))
        return levelled(sound.take(np.arange(start, start + length), mode="wrap"), decibels)

    def join(self, utterances, seconds, gap=lambda: 0.0, between=None, under=None):
        """`between` fills the gaps of over 3 s, and `under` lies under everything. Each is (sound, dB)."""
        parts, turns, now = [], [], 0
        for samples, text, language in utterances:
            length = round(gap() * RATE)
            filled = between and length > 3 * RATE
            parts += [self.excerpt(between[0], length, between[1]) if filled else np.zeros(length)]
            parts += [levelled(samples, self.random.uniform(-28, -22))]
            start, now = now + length, now + length + len(samples)
            turns.append({"start": start / RATE, "end": now / RATE, "text": text, "language": language})
            if now > seconds * RATE:
                break
        samples = np.concatenate(parts)
        return samples + (self.excerpt(under[0], now, under[1]) if under else 0), turns


def without(samples, spans):
    keep = np.ones(len(samples), bool)
    for start, end in spans:
        keep[max(round((start - 0.3) * RATE), 0) : round((end + 0.3) * RATE)] = False
    return samples[keep]


def long_recordings(m):
    """Each is a set's name, samples and turns. Every call draws another order, and other pauses and noise."""

    def gaps(share):
        return lambda: m.random.uniform(4, 16) if m.random.random() < share else m.random.uniform(0.1, 1.5)

    def both():
        return m.shuffled(m.books[::2] + [p for p, _ in zip(m.prompts("en", ".g722", 2), range(20))])

    yield "read", *m.join(m.books, 300)
    yield "read", *m.join(m.shuffled(m.books), 300)
    for _ in range(2):
        yield "telephone", *m.join(m.prompts("en", ".wav", 2), 120, gaps(0.05), under=(m.room, -55))
    yield "room", *m.join(both(), 240, gaps(0.3), under=(m.room, -38))
    yield "music", *m.join(both(), 150, gaps(0.3), between=(m.music, -24))
    yield "music", *m.join(both(), 120, gaps(0.3), under=(m.music, -33))
    for language in ("es", "fr", "it", "ru"):
        yield "languages", *m.join(m.prompts(language, ".g722", 3), 75, gaps(0.05), under=(m.room, -50))
    for pair in (("en", "es"), ("fr", "en")):
        sources = [m.prompts(language, ".g722", 8) for language in pair]
        turns = (next(sources[i % 2]) for i in range(99) for _ in range(m.random.integers(1, 5)))
        yield "switching", *m.join(turns, 80, gaps(0), under=(m.room, -55))


def clips(m):
    for (samples, text, language), _ in zip(m.prompts("en", ".wav", 1, 1), range(30)):
        yield "words", samples, [{"start": 0, "end": len(samples) / RATE, "text": text, "language": language}]
    for path, spans in m.meetings.items():
        yield "meetings", read(path), [{"start": a, "end": b, "text": "", "language": "en"} for a, b in spans]


def aligned(speech):
    """Each turn is a word, as a forced aligner placed it."""
    tier = (speech / "conversation/spontaneous.TextGrid").read_text().split('"IntervalTier"')[1]
    words = re.findall(r'([\d.]+)\n([\d.]+)\n"(.+)"', tier)
    turns = [{"start": float(a), "end": float(b), "text": text, "language": "en"} for a, b, text in words]
    return "starts_ms", read(speech / "conversation/spontaneous.flac"), turns


def main(speech, root, folder):
    for half, name in enumerate(("tune", "test")):
        (folder / name).mkdir(parents=True, exist_ok=True)
        m, manifest = Material(speech, root, half), []
        draws = [long_recordings(m) for _ in range(DRAWS)]
        for i, (kind, samples, turns) in enumerate(chain(draws[0], clips(m), [aligned(speech)], *draws[1:])):
            manifest.append({"file": f"{kind}{i}.wav", "set": kind, "turns": turns})
            soundfile.write(folder / name / manifest[-1]["file"], np.clip(samples, -1, 1), RATE)
        (folder / name / "manifest.json").write_text(json.dumps(manifest))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
