"""Whisper's transcripts against openai-whisper's, on LibriSpeech utterances joined into one long file.

    python benchmarks/whisper_parity.py wer FOLDER tiny base small
    python benchmarks/whisper_parity.py parity FOLDER tiny base

FOLDER holds 16 kHz files and manifest.tsv, with the columns file and text. Needs the `bench` extra.
"""

import argparse
import csv
import hashlib
import json
from pathlib import Path

import numpy as np
import soundfile

import refimpl

PARITY = {
    "greedy": {},
    "words": {"word_timestamps": True},
    "beam": {"beam_size": 5},
    "options": {
        "word_timestamps": True,
        "hallucination_silence_threshold": 0.5,
        "initial_prompt": "A lecture on poisons.",
        "carry_initial_prompt": True,
        "clip_timestamps": "3,50,100.5,140",
    },
}


def long_file(folder, first=0):
    with (folder / "manifest.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    rows = rows[first:] + rows[:first]
    samples = np.concatenate([soundfile.read(folder / row["file"], dtype="float32")[0] for row in rows])
    return samples, " ".join(row["text"] for row in rows)


def peer(size, samples, cache, **options):
    key = hashlib.sha256(samples.tobytes() + json.dumps(options, sort_keys=True).encode()).hexdigest()[:12]
    path = cache and cache / f"{size}-{key}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    from peers import openai_whisper

    result = openai_whisper.transcribe(openai_whisper.load(size), samples, **options)
    if path:
        path.write_text(json.dumps(result))
    return result


def word_error_rate(reference, text):
    import jiwer
    from whisper.normalizers import EnglishTextNormalizer

    return round(100 * jiwer.wer(*map(EnglishTextNormalizer(), (reference, text))), 2)


def differences(ours, theirs):
    if [segment.tokens for segment in ours] != [segment["tokens"] for segment in theirs]:
        return {"same_tokens": False}
    segments = list(zip(ours, theirs))
    words = [pair for a, b in segments for pair in zip(a.words or [], b.get("words", []), strict=True)]

    def worst(pairs, *keys):
        return round(max((abs(getattr(a, key) - b[key]) for a, b in pairs for key in keys), default=0), 6)

    return {
        "same_tokens": True,
        "segments": len(segments),
        "segment_seconds": worst(segments, "start", "end"),
        "scores": worst(segments, "avg_logprob", "no_speech_prob", "compression_ratio"),
        "same_words": all(a.word == b["word"] for a, b in words),
        "words": len(words),
        "word_seconds": worst(words, "start", "end"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["wer", "parity"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--cases", nargs="+", choices=PARITY, default=list(PARITY))
    parser.add_argument("--first", type=int, default=0, help="start at this utterance, and wrap around")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dtype")
    parser.add_argument("--cache", type=Path, help="a folder that keeps openai-whisper's results")
    args = parser.parse_args()
    samples, reference = long_file(args.folder, args.first)
    for size in args.sizes:
        model = refimpl.load(size, args.backend, args.dtype)
        if args.check == "wer":
            ours = model.transcribe(samples, language="en")
            theirs = peer(size, samples, args.cache, language="en")
            rates = [word_error_rate(reference, text) for text in (ours.text, theirs["text"])]
            print(json.dumps({"model": size, "refimpl": rates[0], "openai-whisper": rates[1]}), flush=True)
            continue
        for case in args.cases:
            options = {"temperature": 0.0, **PARITY[case]}
            ours = model.transcribe(samples, sequential=True, **options).segments
            theirs = peer(size, samples, args.cache, **options)["segments"]
            print(json.dumps({"model": size, "case": case, **differences(ours, theirs)}), flush=True)


if __name__ == "__main__":
    main()
