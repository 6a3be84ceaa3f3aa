"""From a recording to its text, on the reference alone: python examples/minimal_whisper.py FILE.wav"""

import sys

import numpy as np

import refimpl
from refimpl.audio import read
from refimpl.reference import mel, whisper
from refimpl.reference.generate import generate
from refimpl.reference.ops import ArrayOps
from refimpl.reference.sampling import Rules

model = refimpl.load("tiny", backend="numpy")  # only for its weights and its tokenizer
encoder, decoder, ids = model.weights.encoder, model.weights.decoder, model.tokenizer.controls
ops, samples = ArrayOps(np), read(sys.argv[1])  # 16 kHz mono

for start in range(0, len(samples), mel.WINDOW_SAMPLES):  # Whisper takes exactly 30 s at a time
    window = samples[start : start + mel.WINDOW_SAMPLES]
    window = np.pad(window, (0, mel.WINDOW_SAMPLES - len(window)))
    features = mel.log_mel(ops, window[None], encoder.mel_bins)  # [1, 3000, 80]
    encoded = whisper.encode(ops, encoder, features)  # [1, 1500, 384]
    cross_kv = list(whisper.cross_kv(ops, decoder, encoded))

    # The token that follows <|startoftranscript|> names the language.
    rules = Rules(suppress=(*range(ids.languages.start), *range(ids.languages.stop, ids.timestamp_end)))
    language = generate(ops, decoder, whisper.states, [ids.sot], cross_kv, 1, rules)
    prompt = [ids.sot, *language, ids.transcribe, ids.no_timestamps]
    tokens = generate(ops, decoder, whisper.states, prompt, cross_kv, 224, Rules(stop=(ids.eot,)))
    print(model.tokenizer.decode(tokens).strip())
