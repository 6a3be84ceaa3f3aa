"""What dtype="fp8" costs Whisper against float32, with real weights. Prints a line of JSON for each group.

    python benchmarks/fp8_accuracy.py FOLDER/test small turbo --windows 8

FOLDER is from whisper_recordings.py. Its utterances are packed into 30 s windows of one language, and each
window is decoded greedily, without timestamps, in both types. `changed` counts the choices that differ when
both read float32's tokens (teacher forcing). The interval is a 95 % bootstrap over windows of the change in
word error rate. Needs the `bench` extra.
"""

import argparse
import json
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import soundfile
from whisper_accuracy import errors

import refimpl
from refimpl.reference.mel import WINDOW_SAMPLES
from refimpl.reference.ops import log_softmax

RATE, GAP = 16000, np.zeros(2400, np.float32)


def windows(folder, entry):
    """A recording's utterances, as (samples, turns), with as many in each window as fit."""
    samples, packed = soundfile.read(folder / entry["file"], dtype="float32")[0], []
    for turn in entry["turns"]:
        part = np.concatenate([samples[round(turn["start"] * RATE) : round(turn["end"] * RATE)], GAP])
        if room := next((w for w in packed if sum(map(len, w[0])) + len(part) <= WINDOW_SAMPLES), None):
            room[0].append(part), room[1].append(turn)
        elif len(part) <= WINDOW_SAMPLES:
            packed.append(([part], [turn]))
    return [(np.concatenate(parts), turns) for parts, turns in packed]


def groups(folder, count):
    """The first windows of each recording come first, as they are the fullest."""
    manifest = json.loads((folder / "manifest.json").read_text())
    english = [
        next(e for e in manifest if e["set"] == name) for name in ("read", "telephone", "room", "music")
    ]
    for name, entries in [("English", english), ("other", [e for e in manifest if e["set"] == "languages"])]:
        yield name, list(filter(None, chain(*zip_longest(*(windows(folder, e) for e in entries)))))[:count]


def decode(model, work):
    """Each window's prompt, encoder output and greedy tokens."""
    ids, encoded = model.tokenizer.controls, [model.encode(samples) for samples, _ in work]
    languages = [ids.languages[model.languages.index(turns[0]["language"])] for _, turns in work]
    prompts = [[ids.sot, language, ids.transcribe, ids.no_timestamps] for language in languages]
    results = model.generate(prompts, encoded, 224, suppress_tokens=range(ids.eot + 1, model.net.vocabulary))
    return prompts, encoded, [result.tokens for result in results]


def measure(exact, narrow, work):
    (prompts, encoded, tokens), (_, rounded, other_tokens) = decode(exact, work), decode(narrow, work)
    eot, changed, divergence = exact.tokenizer.controls.eot, [], []
    for prompt, text, *audio in zip(prompts, tokens, encoded, rounded):
        p, q = (
            log_softmax(np, model.logits(prompt + text, x)[len(prompt) - 1 :, : eot + 1])
            for model, x in zip((exact, narrow), audio)
        )
        changed += (p.argmax(axis=1) != q.argmax(axis=1)).tolist()
        divergence += (np.exp(p) * (p - q)).sum(axis=1).tolist()

    def scored(rows):
        texts = [[{"text": exact.tokenizer.decode(row)}] for row in rows]
        return np.array(
            [errors({"set": "", "turns": turns}, text) for (_, turns), text in zip(work, texts)]
        ).T

    (before, words), (after, _) = scored(tokens), scored(other_tokens)
    draws = np.random.default_rng(0).integers(len(work), size=(10000, len(work)))
    changes = 100 * (after - before)[draws].sum(axis=1) / words[draws].sum(axis=1)
    return {
        "windows": len(work),
        "choices": len(changed),
        "changed": sum(changed),
        "kl_nats": round(np.mean(divergence), 5),
        "words": int(words.sum()),
        "wer": [round(100 * wrong.sum() / words.sum(), 2) for wrong in (before, after)],
        "interval": np.percentile(changes, [2.5, 97.5]).round(2).tolist(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--windows", type=int, default=8, help="for English, and again for the others")
    parser.add_argument("--dtype", default="fp8")
    parser.add_argument("--backend", default="cpu", help="of that dtype; float32 always runs on the CPU")
    args = parser.parse_args()
    for size in args.sizes:
        exact, narrow = refimpl.load(size, "cpu", "float32"), refimpl.load(size, args.backend, args.dtype)
        for name, work in groups(args.folder, args.windows):
            print(json.dumps({"model": size, "group": name, **measure(exact, narrow, work)}), flush=True)


if __name__ == "__main__":
    main()
