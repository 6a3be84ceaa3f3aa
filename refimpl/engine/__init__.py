"""One batched decoding loop for all three models."""

from .batch import Decoder
from .network import Network
from .requests import Job, Request

__all__ = ["Decoder", "Job", "Network", "Request"]
