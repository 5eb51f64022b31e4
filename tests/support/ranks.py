"""A rank whose "actors" are the real kinds of work, run in this process and so with no Ray."""

import pickle
import threading
from concurrent.futures import Future

from raypipe.decode.decoder import choose_decoder
from raypipe.manifest import Manifest
from raypipe.storage.health import StoreHealth
from raypipe.training.order import Order
from raypipe.training.rank import RankBatches, StreamConfig
from raypipe.training.trainer_gpu import TrainerOptions
from raypipe.worker.decoder_setup import Connected, DecoderSetup
from raypipe.worker.work import LoadClips, PlanClips


def through_object_store(value):
    """Return a copy whose arrays are read-only, as Ray gives them."""
    buffers = []
    pickled = pickle.dumps(pickle.loads(pickle.dumps(value)), 5, buffer_callback=buffers.append)
    return pickle.loads(pickled, buffers=[bytes(each) for each in buffers])


class InProcessDecoder(DecoderSetup):
    """Decodes in the test's own process, which has the stand-in driver and counts its calls."""

    def connect(self, device="cpu"):
        return Connected(choose_decoder(self.choice, device))


class LocalPool:
    def __init__(self, paths, spec, decoder):
        self.manifest = Manifest({"key": [f"k{at}" for at in range(len(paths))], "path": paths})
        self._spec, self._decoder, self._work = spec, decoder, None
        self._lock = threading.Lock()
        self.answers = []

    def start(self, rows_per_call, forwarder):
        if self._work is None:
            loading = LoadClips(self._spec, raw_frames=True)
            self._work = PlanClips(self._spec, forwarder) if forwarder else loading
            self._work.prepare(InProcessDecoder(self._decoder), StoreHealth())
        return 1

    def submit(self, requests):
        with self._lock:
            answers = through_object_store(list(self._work.answers(iter(requests))))
        self.answers += answers
        (future := Future()).set_result(answers)
        return future

    def trainer_device(self):
        return "cpu"

    def close(self):
        pass


def local_rank(
    paths,
    spec,
    decode_in="actors",
    decoder="cpu",
    *,
    engines=2,
    timeout_seconds=60,
    max_failed=1,
    identity="this stream",
    **order,
):
    """Return the batches and their pool. The rows' keys are k0, k1 and so on."""
    trainer = TrainerOptions(decoder, engines, timeout_seconds) if decode_in == "trainer" else None
    pool = LocalPool(
        [each if isinstance(each, str) else str(each) for each in paths], spec, decoder
    )
    order = Order(len(paths), 0, **{"shuffle": False, "drop_last": False, "batch_size": 4} | order)
    return RankBatches(StreamConfig(spec, max_failed, identity, trainer), order, pool), pool
