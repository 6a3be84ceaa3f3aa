"""The one engine behind every model: continuous batching over a KV cache, for any number of callers.

scheduler.py shares the model among the clients of tasks.py, batch.py prefills and steps the running
requests, cache.py holds their keys and values, and requests.py has beam search.
"""

from .network import Network
from .requests import Job, Request
from .scheduler import Scheduler
from .tasks import Batched, Client, Task, Work

__all__ = ["Batched", "Client", "Job", "Network", "Request", "Scheduler", "Task", "Work"]
