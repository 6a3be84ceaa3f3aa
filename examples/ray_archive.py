"""Transcribe an archive on several GPUs or machines with Ray Data, one worker for each GPU.

    pip install '.[ray]'
    python examples/ray_archive.py archive/ --workers 4 -o transcripts

Every machine must see the recordings at the same paths. Ray replaces a worker that dies and runs its
batch again. Only this process writes outputs, so a second run resumes the first.
"""

import argparse
import os
import site
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import ray

import refimpl
from refimpl.archive import Outputs, gather
from refimpl.formats import FORMATS
from refimpl.output import printable


class Worker:
    def __init__(self, model, backend, format):
        self.model, self.format = refimpl.load(model, backend), format
        self.word_timestamps = format in ("srt", "vtt") and self.model.has_word_timestamps

    def __call__(self, batch):
        # One call batches windows across the files.
        results = self.model.transcribe_many(batch["path"].tolist(), word_timestamps=self.word_timestamps)
        failed = [isinstance(result, Exception) for result in results]
        texts = [str(r) if bad else r.render(self.format) for r, bad in zip(results, failed)]
        return {"index": batch["index"], "text": texts, "failed": failed}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("audio", nargs="+", help="files or folders")
    parser.add_argument("-o", "--output-dir", type=Path, required=True)
    parser.add_argument("-f", "--format", default="txt", choices=FORMATS)
    parser.add_argument("--model", default="large-v3-turbo")
    parser.add_argument("--backend", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--files-per-batch", type=int, default=32)
    args = parser.parse_args(argv)

    failures = []
    inputs = gather(args.audio, failures.append)
    outputs = Outputs(inputs, args.output_dir)
    if work := [item for item in inputs if not outputs.is_done(item, args.format)]:
        with cluster():
            for row in transcribed([item.identity for item in work], args).iter_rows():
                if row["failed"]:
                    failures.append(row["text"])
                else:
                    outputs.write(work[row["index"]], args.format, row["text"])
    for failure in failures:
        print(printable(str(failure)), file=sys.stderr)
    return 1 if failures else 0


@contextmanager
def cluster():
    """Joins the cluster that RAY_ADDRESS names, or starts a local one that contacts nobody."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if os.environ.get("RAY_ADDRESS") or ray.is_initialized():
        ray.init(ignore_reinit_error=True)
        yield
        return
    # Even with usage reports off, Ray asks the clouds' metadata servers where it runs, unless it finds
    # this file in its home folder. So it gets a home of its own, with your packages and caches.
    yours = {
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "CUPY_CACHE_DIR": str(Path.home() / ".cupy" / "kernel_cache"),
    }
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = yours | dict(os.environ, HOME=home, USERPROFILE=home)
        with patch.dict(os.environ, environment), ray.init("local", include_dashboard=False):
            yield


def transcribed(paths, args):
    size = min(args.files_per_batch, -(-len(paths) // args.workers))
    rows = [{"index": index, "path": path} for index, path in enumerate(paths)]
    return ray.data.from_items(rows, override_num_blocks=-(-len(rows) // size)).map_batches(
        Worker,
        fn_constructor_args=(args.model, args.backend, args.format),
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        num_gpus=int(args.backend == "cuda"),  # Ray shows each worker only its own card
        batch_size=size,
    )


if __name__ == "__main__":
    sys.exit(main())
