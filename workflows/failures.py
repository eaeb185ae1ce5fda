"""Goes through a user's photos so that no one of them costs the others' results."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ..inference.inputs import as_user_error, originals
from ..util.console import Progress, warn
from ..util.errors import UserError


class Failures:
    """Reports each failure as it happens, and ends the command with exit code 2 once the other files are done."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, error: UserError) -> None:
        self.count += 1
        warn(str(error))

    def check(self, outcome: str = "The rest are done.") -> None:
        if self.count:
            raise UserError(f"{self.count:,} of the files failed, as listed above. {outcome}")


def each_photo[T](
    paths: Sequence[str], work: Callable[[str], T], title: str, failures: Failures
) -> Iterator[tuple[str, T]]:
    """Each path for which `work` succeeds, with its result."""
    with Progress(title) as progress:
        for number, path in enumerate(paths):
            progress.show(number / len(paths))
            try:
                _require_one_picture(path)
                result = work(path)
            except Exception as error:
                failures.add(as_user_error(path, error))
            else:
                yield path, result


def _require_one_picture(path: str) -> None:
    first, *more = islice(originals([path], live=False), 2)
    if isinstance(first, UserError):
        raise first
    if more:
        raise UserError(f"{path} holds several pictures. Save each as a file of its own.")
