"""What int8 weights cost Whisper in word error rate, utterance by utterance, so that no cut differs.

    python benchmarks/int8_wer.py SIZE FOLDER...

Each FOLDER holds recordings and manifest.tsv, with the columns file and text. Needs the `bench` extra.
"""

import csv
import sys
from pathlib import Path

from whisper_parity import word_error_rate

import refimpl

size, *folders = sys.argv[1:]
for folder in map(Path, folders):
    rows = list(csv.DictReader((folder / "manifest.tsv").read_text().splitlines(), delimiter="\t"))
    reference, paths = " ".join(row["text"] for row in rows), [folder / row["file"] for row in rows]
    for dtype in (None, "int8"):
        model = refimpl.load(size, dtype=dtype)
        results = model.transcribe_many(paths, language="en", temperature=0.0)
        rate = word_error_rate(reference, " ".join(result.text for result in results))
        print(size, folder.name, model.dtype, rate, flush=True)
