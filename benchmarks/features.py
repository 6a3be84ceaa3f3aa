"""Times each feature through the API and, where it has a command, through the CLI as a whole process.

    python benchmarks/features.py AUDIO [--model base] [--backend auto] [--only beam words]

AUDIO is a few minutes of English speech: a recording, or 16 kHz samples as .npy, which leaves out the CLI.
The AuriStream and Voxtral rows use random weights; Voxtral's run only on a GPU. --peer adds faster-whisper
in float32 on the CPU, batched where it can be, and needs the `bench` extra.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

import refimpl
from refimpl import bench
from refimpl.audio import read
from refimpl.engine import Request
from refimpl.families import load_random

RATE = 16000


def save(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def clips_of(samples):
    starts = np.linspace(0, len(samples) - 5 * RATE, 200, dtype=int)
    return [samples[start : start + 5 * RATE] for start in starts]


def whisper_rows(args, samples):
    """Each is a name, the work in seconds of audio, the API call, and the command's arguments."""
    model = refimpl.load(args.model, args.backend, args.dtype)
    length, hour = len(samples) / RATE, np.resize(samples, 3600 * RATE)
    clips = clips_of(samples)

    def transcribing(name, audio, flags="", **options):
        def work():
            return model.transcribe(audio, language="en", **options)

        return name, f"{len(audio) / RATE:.0f} s", work, ([audio], f"transcribe --language en {flags}")

    yield "load", "", lambda: refimpl.load(args.model, args.backend, args.dtype), None
    yield transcribing("short", clips[0])
    yield transcribing("greedy", samples)
    yield transcribing("sequential", samples, "--sequential", sequential=True)
    yield transcribing("beam", samples, "--beam-size 5", beam_size=5)
    yield transcribing("words", samples, "--word-timestamps True", word_timestamps=True)
    yield "language", f"{length:.0f} s", lambda: model.detect_language(samples), None
    yield "files", "200 x 5 s", lambda: model.transcribe_many(clips), (clips, "transcribe -o out")
    yield transcribing("hour", hour)
    yield (
        "embed",
        f"{length:.0f} s",
        lambda: model.embed(samples, bins=2),
        ([samples], "embed --bins 2 -o out.npz"),
    )


def auristream_rows(args):
    model, ids = load_random("auristream-100m", args.backend, args.dtype), bench.random_tokens(1, 12000)[0]
    for name, options in [("sample", {}), ("top-p", {"top_p": 0.9}), ("top-k", {"top_k": 50})]:
        yield (
            name,
            "500 tokens",
            lambda o=options: model.generate(ids[:500], None, 500, 1.0, seed=0, **o),
            None,
        )
    yield "score", "12,000 tokens", lambda: model.score(ids), None
    yield "many", "120 x 100 tokens", lambda: model.score(ids.reshape(120, 100)), None
    yield "states", "12,000 tokens", lambda: model.embed(ids, "all", bins=2), None


def voxtral_rows(args):
    model, clips = load_random("voxtral-mini", args.backend, args.dtype), bench.noise(60)
    prompt, audio = [1, 3, 25, *[24] * 375 * 60, 4], np.concatenate(clips)
    rules, prefixes = model.rules(None, 0.95, ()), model.prefixes

    def turn(tokens):
        def request(cached):
            rows = None if cached else model.encode_audio([np.array(tokens)], [audio], RATE)[0]
            return Request(tokens, 200, rows, 0.2, rules=rules)

        return list(prefixes.answer(np.array(tokens), request))

    def first_turn():
        prefixes.latest = None
        turn(prompt)

    yield "chat", "30 min, 200 tokens", first_turn, None
    yield "next-turn", "200 tokens", lambda: turn([*prompt, *range(1000, 1020)]), None


def peer_rows(args, samples):
    """faster-whisper's way to do the same work, by name."""
    from faster_whisper import BatchedInferencePipeline
    from peers import on_cpu

    with tempfile.TemporaryDirectory() as folder:
        on_cpu.convert(args.model, converted := f"{folder}/model")
        model = on_cpu.load_faster_whisper(converted)
    batched = BatchedInferencePipeline(model)

    def transcribing(audios, by=batched, **options):
        options = on_cpu.GREEDY | options
        return lambda: [list(by.transcribe(audio, **options)[0]) for audio in audios]

    return {
        "short": transcribing(clips_of(samples)[:1]),
        "greedy": transcribing([samples]),
        "sequential": transcribing([samples], model),
        "beam": transcribing([samples], beam_size=5),
        "words": transcribing([samples], word_timestamps=True),
        "language": lambda: model.detect_language(samples),
        "files": transcribing(clips_of(samples), language=None),
        "hour": transcribing([np.resize(samples, 3600 * RATE)]),
    }


def timed(work, runs):
    for _ in range(runs):
        start = time.perf_counter()
        work()
    return f"{time.perf_counter() - start:.3g}"


def through_cli(args, recordings, line):
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{i}.wav" for i in range(len(recordings))]
        for name, samples in zip(names, recordings):
            save(Path(folder, name), samples)
        command, *flags = line.split()
        flags += [
            "--model",
            args.model,
            "--backend",
            args.backend,
            *["--dtype", args.dtype] * bool(args.dtype),
        ]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "refimpl", command, *names, *flags],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - start


def rows(args, samples):
    yield from whisper_rows(args, samples)
    yield from auristream_rows(args)
    if load_random("tiny", args.backend).ops.on_gpu:
        yield from voxtral_rows(args)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--model", default="base")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dtype")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--only", nargs="+")
    parser.add_argument(
        "--runs", type=int, default=1, help="of each API call; the last is timed. A GPU needs 2"
    )
    return parser.parse_args()


if __name__ == "__main__":
    args = parse()
    samples = (np.load if args.audio.suffix == ".npy" else read)(args.audio)
    peers = peer_rows(args, samples) if args.peer else {}
    print("| Feature | Work | API, s | CLI, s | faster-whisper, s |\n|---|---|---|---|---|")
    for name, size, work, command in rows(args, samples):
        if name in (args.only or [name]):
            api = timed(work, args.runs)
            cli = f"{through_cli(args, *command):.3g}" if command and args.audio.suffix != ".npy" else ""
            peer = timed(peers[name], args.runs) if name in peers else ""
            print(f"| {name} | {size} | {api} | {cli} | {peer} |", flush=True)
