"""Whisper's transcripts against its peers', on the recordings that whisper_recordings.py builds.

    python benchmarks/whisper_accuracy.py FOLDER/test base

Every system is greedy and float32, is not told the language, and is otherwise at its defaults;
faster-whisper has its VAD on. The peers' results are kept in FOLDER. A peer's `margins` are the points by
which its rates may differ from refimpl's through the choice of utterances. Needs the `bench` extra.
"""

import argparse
import json
import time
import warnings
from bisect import bisect
from collections import Counter, defaultdict
from difflib import SequenceMatcher
from functools import cache
from itertools import accumulate
from pathlib import Path
from statistics import pstdev

import jiwer
import soundfile

PEERS = ["openai-whisper", "faster-whisper"]
TIMED = ("meetings", "starts_ms")
TOLERANCE = 0.25  # seconds by which the middle of a word may lie outside all speech


@cache
def load(system, size, folder):
    """A function from samples and options to segments, as dictionaries."""
    if system == "refimpl":
        import refimpl

        model = refimpl.load(size)
        return lambda samples, **options: model.transcribe(samples, **options).to_dict()["segments"]
    if system == "openai-whisper":
        from peers import openai_whisper

        model = openai_whisper.load(size)
        return lambda samples, **options: openai_whisper.transcribe(model, samples, **options)["segments"]
    from dataclasses import asdict

    from peers import on_cpu

    if not (converted := folder.parent / f"ctranslate2-{size}").exists():
        on_cpu.convert(size, str(converted))
    model = on_cpu.load_faster_whisper(str(converted))
    greedy = {"beam_size": 1, "best_of": 1, "vad_filter": True}
    return lambda samples, **options: list(map(asdict, model.transcribe(samples, **greedy, **options)[0]))


def result(system, size, folder, entry, options):
    path = folder / f"{system}-{size}" / (entry["file"] + ".json")
    if system == "refimpl" or not path.exists():
        transcribe, start = load(system, size, folder), time.process_time()
        samples = soundfile.read(folder / entry["file"], dtype="float32")[0]
        segments = transcribe(samples, **{"word_timestamps": entry["set"] in TIMED, **options})
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"segments": segments, "cpu_seconds": time.process_time() - start}))
    return json.loads(path.read_text())


@cache
def normaliser(english):
    from whisper.normalizers import BasicTextNormalizer, EnglishTextNormalizer

    return EnglishTextNormalizer() if english else BasicTextNormalizer(remove_diacritics=True)


def errors(entry, segments):
    """Errors and words. The meetings have no transcript: their errors are words where nobody speaks."""
    turns = entry["turns"]
    if entry["set"] == "meetings":
        middles = [(word["start"] + word["end"]) / 2 for segment in segments for word in segment["words"]]
        inside = [any(t["start"] - TOLERANCE <= m <= t["end"] + TOLERANCE for t in turns) for m in middles]
        return inside.count(False), len(inside)
    if entry["set"] == "starts_ms":  # scaled so that the percentage is the mean error in milliseconds
        words = [word for segment in segments for word in segment["words"]]
        texts = [word["word"].strip(" .,?!").lower() for word in words], [turn["text"] for turn in turns]
        blocks = SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks()
        gaps = [abs(words[i + k]["start"] - turns[j + k]["start"]) for i, j, n in blocks for k in range(n)]
        return 10 * sum(gaps), len(gaps)
    return sum(errors_by_utterance(entry, segments).values()), len(normalised(entry, turns).split())


def normalised(entry, parts):
    english = all(turn["language"] == "en" for turn in entry["turns"])
    return normaliser(english)(" ".join(part["text"] for part in parts))


def errors_by_utterance(entry, segments):
    turns = entry["turns"]
    ends = list(accumulate(len(normalised(entry, [turn]).split()) for turn in turns))
    reference, text = normalised(entry, turns), normalised(entry, segments)
    [edits] = jiwer.process_words(reference or "nothing", text if reference else "nothing " + text).alignments
    counts = Counter({turn["text"]: 0 for turn in turns})
    for edit in (edit for edit in edits if edit.type != "equal"):
        inserted = [edit.ref_start_idx] * (edit.hyp_end_idx - edit.hyp_start_idx)
        places = range(edit.ref_start_idx, edit.ref_end_idx) or inserted
        counts.update(turns[min(bisect(ends, place), len(turns) - 1)]["text"] for place in places)
    return counts


def margin(ours, theirs):
    """Half the 95 % interval of a difference in errors. All draws of an utterance are one sample."""
    return 1.96 * len(ours) ** 0.5 * pstdev(ours[text] - theirs[text] for text in ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--systems", nargs="+", default=["refimpl", *PEERS])
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--options", type=json.loads, default={}, help="refimpl's, as JSON")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    manifest = json.loads((args.folder / "manifest.json").read_text())
    manifest = [entry for entry in manifest if not args.sets or entry["set"] in args.sets]
    for size in args.sizes:
        ours = {}
        for system in args.systems:
            wrong, words, apart, seconds = Counter(), Counter(), defaultdict(Counter), 0
            for entry in manifest:
                got = result(system, size, args.folder, entry, args.options if system == "refimpl" else {})
                for total, count in zip((wrong, words), errors(entry, got["segments"])):
                    total[entry["set"]] += count
                if entry["set"] not in TIMED:
                    apart[entry["set"]].update(errors_by_utterance(entry, got["segments"]))
                seconds += got["cpu_seconds"]
            row = {name: round(100 * wrong[name] / max(words[name], 1), 1) for name in words}
            if system == "refimpl":
                ours = apart
            else:
                row["margins"] = {n: round(100 * margin(ours[n], apart[n]) / words[n], 1) for n in ours}
            print(json.dumps({"model": size, "system": system, **row, "cpu_s": round(seconds)}), flush=True)


if __name__ == "__main__":
    main()
