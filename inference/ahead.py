"""Work done on threads, a little ahead of its use."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

THREADS, DEPTH = 2, 4


def ahead[T, U](
    work: Callable[[T], U], items: Iterable[T], is_live: Callable[[T], bool] = lambda _: False
) -> Iterator[U]:
    """Like `map`. A live item's result is given before the next item is asked for."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            if is_live(item):
                while pending:
                    yield pending.popleft().result()
                yield work(item)
                continue
            pending.append(pool.submit(work, item))
            if len(pending) > DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
