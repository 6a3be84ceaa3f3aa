"""The settings of one call (`Plan`), and one recording's state within it (`Take`)."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..audio import Recording
from ..audio.speech import Span, Survey
from ..engine import Batched, Job, Request, Work
from ..reference.arrays import Array
from ..reference.mel import HOP, WINDOW_FRAMES
from ..reference.sampling import Rules, Timestamps
from ..transcript import Segment
from ..transcription.attempts import Attempt, compression_ratio
from ..transcription.features import Window, peak_of
from ..transcription.languages import CODES
from .options import Options
from .passes import Identify, Passes, Reading, Reread
from .surveying import surveys
from .tokenizer import TIMES, Tokenizer
from .words import add_words, split

CHAIN = 4  # windows in a lane; more would leave too few lanes for a batch
AMPLE_VOICE = 100  # voiced frames: about 8 s of speech


class Plan:
    def __init__(self, passes: Passes, tokenizer: Tokenizer, options: Options, multilingual: bool) -> None:
        self.passes, self.tokenizer, self.options = passes, tokenizer, options
        self.multilingual = multilingual
        self.controls = tokenizer.controls
        self.context = len(passes.weights.decoder.positions.weight)
        self.room = self.context // 2 - 1  # for everything that comes before `sot`
        self.hotwords = self.fitted("hotwords", self.room // 2 if options.initial_prompt else self.room)
        self.prompt = self.fitted("initial_prompt", self.room - len(self.hotwords))

    def fitted(self, name: str, room: int) -> list[int]:
        """A list of words keeps its start. A prompt is what was said before, so it keeps its end."""
        text, listed = (getattr(self.options, name) or "").strip(), name == "hotwords"
        ids = self.tokenizer.encode(" " + text) if text else []
        if len(ids) > room:
            part = "first" if listed else "last"
            warnings.warn(f"{name} has {len(ids)} tokens; only the {part} {room} fit", stacklevel=2)
        return ids[:room] if listed else ids[-room:]

    @cached_property
    def rules(self) -> Rules:
        ids, listed = self.controls, self.options.suppress_tokens
        banned = {i for i in listed if i >= 0}.union(self.tokenizer.symbols if -1 in listed else ())
        if listed or not self.options.sequential:
            banned |= {ids.sot, *range(ids.translate, ids.no_timestamps)}
        banned |= set(range(ids.timestamp_begin + TIMES, len(self.passes.weights.decoder.head.weight)))
        first = (self.tokenizer.space, ids.eot)
        return Rules(
            (ids.eot,),
            tuple(sorted(banned)),
            first,
            Timestamps(ids.eot, ids.timestamp_begin, timestamp_end=ids.timestamp_end),
        )

    def preamble(self, history: Sequence[int]) -> list[int]:
        """Hotwords and a carried prompt stay. History gets the room that is left."""
        fixed = self.hotwords + (self.prompt if self.options.carry_initial_prompt else [])
        ids = [*fixed, *history[max(len(history) + len(fixed) - self.room, 0) :]]
        return [self.controls.previous, *ids] if ids else []


class Lane:
    """Spans that are decoded one after another. Different lanes share batches."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans, self.done = spans, False
        self.left = sum(stop - start for start, stop in spans)  # frames still to decode
        self.ready: list[Segment] = []


class Take:
    """It is ready once `divide` has given it lanes."""

    survey: Survey  # not in sequential mode

    def __init__(self, plan: Plan, recording: Recording) -> None:
        self.plan, self.recording, self.options = plan, recording, plan.options
        self.language = plan.options.language if plan.multilingual else "en"
        self.odds: dict[str, float] = {}  # of each language, once it is detected
        self.frames = len(recording) // HOP
        self.encoded: dict[Window, Array] = {}  # by language detection, for decoding to use
        self.peak: float | None = None
        edges = [min(round(100 * time), self.frames) for time in self.options.clip_timestamps] or [0]
        self.clips = [(a, b) for a, b in zip(edges[::2], [*edges[1::2], self.frames]) if a < b]
        self.lanes: list[Lane] = []

    @property
    def likely_lanes(self) -> int:
        """As many as unbroken speech would have."""
        if self.options.sequential:
            return 1
        longest = WINDOW_FRAMES * (CHAIN if self.options.condition_on_previous_text else 1)
        return max(sum(-((start - stop) // longest) for start, stop in self.clips), 1)

    def chains(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Hearing the text before it makes a window more accurate, so unbroken speech shares a lane."""
        chains: list[list[Span]] = []
        for span in spans:
            joins = chains and len(chains[-1]) < CHAIN and chains[-1][-1][1] == span[0]
            if joins and self.options.condition_on_previous_text and self.survey.voiced(*span):
                chains[-1].append(span)
            else:
                chains.append([span])
        return chains

    def window(self, start: int, stop: int) -> Window:
        return Window(
            self.recording, start, min(stop - start, WINDOW_FRAMES), self.options.padding, self.peak
        )

    def encoding(self, window: Window) -> Batched:
        return Batched(self.plan.passes.encode, window, self.plan.passes.ops.encoder_batch_size)

    def hear(self, window: Window) -> Work[Array]:
        return self.encoded.pop(window) if window in self.encoded else (yield self.encoding(window))

    def detect_language(self) -> Work[None]:
        votes = np.zeros(len(self.plan.controls.languages))
        for count, window in enumerate(self.witnesses(), 1):
            self.encoded[window] = yield self.encoding(window)
            p = yield Batched(
                self.plan.passes.identify,
                Identify(self.encoded[window]),
                self.plan.passes.ops.encoder_batch_size,
            )
            votes += p * p.max()  # a window of noise is unsure, and counts for little
            second, first = np.sort(votes)[-2:]
            if count >= 3 and first - second > 1:
                break
        self.language = CODES[int(votes.argmax())]
        self.odds = dict(zip(CODES, (votes / max(votes.sum(), 1e-300)).tolist()))

    def witnesses(self) -> list[Window]:
        """The windows whose language counts: those with the most speech, from all over the recording."""
        if self.options.sequential:  # the first 30 s, with silence for padding
            return [self.window(0, WINDOW_FRAMES)]
        # Those that open a lane come first: they are sure to be decoded as they are, and soon.
        spans = [lane.spans[i] for i in range(CHAIN) for lane in self.lanes if i < len(lane.spans)]
        ranked = sorted(spans, key=lambda span: -min(self.survey.voiced(*span), AMPLE_VOICE))
        ample = [span for span in spans[: len(self.lanes)] if self.survey.voiced(*span) >= AMPLE_VOICE]
        spread = [ample[len(ample) * sixth // 6] for sixth in (0, 2, 4, 1, 3, 5)] if ample else []
        return [self.window(*span) for span in list(dict.fromkeys(spread + ranked))[:6]]

    @property
    def opening(self) -> list[int]:
        ids = self.plan.controls
        if not self.plan.multilingual:
            return [ids.sot]
        return [ids.sot, ids.languages[CODES.index(str(self.language))], getattr(ids, self.options.task)]

    def attempt(self, window: Window, encoded: Array, history: Sequence[int], n: int) -> Work[Attempt]:
        """Decode at the nth temperature. The seed is the window's own, so its batch makes no difference."""
        plan, options, temperature = self.plan, self.options, self.options.temperature[n]
        before = plan.preamble(history)
        prompt = before + self.opening
        job: Job = yield Request(
            prompt,
            min(plan.context // 2, plan.context + 1 - len(prompt)),
            encoded,
            temperature,
            seed=options.seed << 64 | window.seek << 16 | n,
            beams=None if temperature else options.beam_size,
            samples=(options.best_of or 1) if temperature else 1,
            patience=options.patience or 1.0,
            length_penalty=options.length_penalty,
            rules=plan.rules,
            probe=len(before),
            probe_tokens=range(plan.controls.no_speech, plan.controls.no_speech + 1),
        )
        best = job.best
        ratio = compression_ratio(plan.tokenizer.decode(best.tokens))
        average = best.score / (len(best.tokens) + 1)
        return Attempt(best.tokens, best.stopped, temperature, average, ratio, float(job.probed[0]))

    def text_of(self, segment: Segment) -> list[int]:
        return [token for token in segment.tokens if token < self.plan.controls.eot]

    def reread(self, encoded: Array, segments: Sequence[Segment], frames: int = 0) -> Work[Reading]:
        need = Reread(encoded, self.opening, [t for s in segments for t in self.text_of(s)], frames)
        return (yield Batched(self.plan.passes.reread, need, min(self.plan.passes.ops.encoder_batch_size, 4)))

    def add_words(
        self, window: Window, encoded: Array, segments: Sequence[Segment], spoken: float
    ) -> Work[None]:
        texts = [self.text_of(segment) for segment in segments]
        for segment in segments:
            segment.words = []
        if any(texts):
            reading = yield from self.reread(encoded, segments, window.size)
            language = "en" if self.options.task == "translate" else str(self.language)
            spelling = str(self.language) if self.options.sequential else language
            pieces = split(self.plan.tokenizer, [token for text in texts for token in text], spelling)
            add_words(segments, [len(text) for text in texts], pieces, reading, self.options, spoken)


def divide(plan: Plan, takes: Sequence[Take]) -> None:
    """Make the first pass over some recordings, and give each its lanes."""
    ops = plan.passes.ops
    if plan.options.sequential:
        for take in takes:
            take.peak = peak_of(ops, take.recording, plan.passes.weights.encoder.mel_bins)
            take.lanes = [Lane(take.clips)] if take.clips else []
        return
    for take, survey in zip(takes, surveys(ops, [(take.recording, take.clips) for take in takes])):
        take.survey = survey
        take.lanes = list(
            map(Lane, take.chains([span for clip in take.clips for span in survey.spans(*clip)]))
        )
