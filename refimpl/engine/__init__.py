"""The one engine behind every model: continuous batching over a KV cache, for any number of callers.

scheduler.py shares the model among its clients, batch.py prefills and steps the running requests,
cache.py holds their keys and values, and requests.py has beam search.
"""

from .network import Network
from .requests import Job, Request
from .scheduler import Batched, Client, Scheduler, Task, Work

__all__ = ["Batched", "Client", "Job", "Network", "Request", "Scheduler", "Task", "Work"]
