"""Files, file objects and arrays, as the 16 kHz mono float32 samples that the models take."""

from .ahead import read_ahead
from .recording import AudioInput, Recording, read
from .samples import SAMPLE_RATE

__all__ = ["SAMPLE_RATE", "AudioInput", "Recording", "read", "read_ahead"]
