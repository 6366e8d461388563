"""Dividing a stream of samples into those that calibrate and those that judge the result."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain

from bnfold.check.runtime import Feeds
from bnfold.errors import BadInput
from bnfold.quantization.samples import Samples

_FEWEST_SAMPLES = 10
_FEWEST_FEEDS = 3
_STRIDE = 5  # one sample in so many is held out
_EXAMPLES = 8  # calibration feeds that are kept for measuring sensitivity
_HELD_BYTES = 2**25
_FEWEST_HELD, _MOST_HELD = 24, 1024  # feeds; between these limits, as many are held out as fit in _HELD_BYTES
_REMEMBERED = 100_000  # the most samples whose digests are kept, to find duplicates


class Split:
    """Reading `calibration` to its end fills `examples`, and `held_out` with samples from all over the data."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._rest = samples, iter(samples)
        self.held_out: list[Feeds] = []
        self.examples: list[Feeds] = []  # the first of those that calibrate
        self.calibrated = 0  # the number of feeds that calibrate
        self._digests: set[bytes] = set()
        if (first := next(self._rest, None)) is None:
            raise self._too_few(0)
        self.first = first

    def calibration(self, result_bytes: int) -> Iterator[Feeds]:
        """`result_bytes` is the size of the model's result for one feed, which is kept for each that is held out."""
        room = _HELD_BYTES // max(result_bytes + sum(array.nbytes for array in self.first.values()), 1)
        most, stride, distinct, count = min(max(room, _FEWEST_HELD), _MOST_HELD), _STRIDE, 0, 0
        for feeds in chain([self.first], self._rest):
            count += 1
            if self._is_repeated(feeds):  # a copy of a sample that calibrates would flatter the result
                continue
            distinct += 1
            if distinct % stride == 2:  # from the second on, so that even a few feeds leave one to judge
                self.held_out.append(feeds)
                ready = []
                if len(self.held_out) > most:  # thin them out, so that memory does not grow with the data
                    self.held_out, ready, stride = self.held_out[::2], self.held_out[1::2], 2 * stride
            else:
                ready = [feeds]
            self.calibrated += len(ready)
            self.examples += ready[: _EXAMPLES - len(self.examples)]
            yield from ready
        if count > 1 and distinct == 1:
            raise BadInput(f"{self._samples.name} is constant: all its samples are the same. Give real inputs")
        if distinct < _FEWEST_FEEDS or distinct * self._samples.batch_size < _FEWEST_SAMPLES:
            raise self._too_few(distinct)

    def _is_repeated(self, feeds: Feeds) -> bool:
        content = b"".join((array + 0).tobytes() for array in feeds.values())  # adding zero turns -0.0 into 0.0
        digest = blake2b(content, digest_size=12).digest()
        is_repeated = digest in self._digests
        if len(self._digests) < _REMEMBERED:
            self._digests.add(digest)
        return is_repeated

    def _too_few(self, feeds: int) -> BadInput:
        size = self._samples.batch_size
        found = f"{feeds} different sample(s)" if size == 1 else f"{feeds} whole batch(es) of {size}"
        needed = max(_FEWEST_SAMPLES, _FEWEST_FEEDS * size)
        return BadInput(
            f"too few samples: {self._samples.name} has {found}. It takes {needed}, and 100 or more are best"
        )
