"""Words invented over the tests' generated sounds, and speech lost under them.

python benchmarks/whisper_gate.py tiny base [--music FILE...]

Of each instrumental FILE, the first two minutes are played after a sentence.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import refimpl
from refimpl.audio import read

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from transcription.signals import CHANGING, STEADY, join, mix, words

SOUNDS = STEADY | CHANGING

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("sizes", nargs="+")
parser.add_argument("--music", nargs="+", default=[])
args = parser.parse_args()

for size in args.sizes:
    model = refimpl.load(size)
    alone = model.transcribe_many(sound(12) for sound in SOUNDS.values())
    noises = [name for name in SOUNDS if name != "silence"]
    mixed = model.transcribe_many(
        (mix(join(3, "garden", 3), SOUNDS[name], snr=0) for name in noises), language="en"
    )
    said = set(words("garden"))
    report = {
        "model": size,
        "sounds": len(SOUNDS),
        "invented": {name: result.text for name, result in zip(SOUNDS, alone) if result.text},
        "mixtures": len(noises),
        "lost": [name for name, result in zip(noises, mixed) if not result.text],
        "words_right": round(sum(len(said & set(words(r.text))) for r in mixed) / len(said) / len(mixed), 2),
    }
    print(json.dumps(report), flush=True)
    for path in args.music:
        start = time.perf_counter()
        result = model.transcribe(join("garden", read(path)[: 120 * 16000]), language="en")
        seconds = round(time.perf_counter() - start, 1)
        report = {"model": size, "music": path, "duration": result.duration, "seconds": seconds}
        print(json.dumps(report | {"text": result.text}), flush=True)
