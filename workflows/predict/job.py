"""One run of `wbdetr predict`. No input that fails, and no interruption, costs the results of the others."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from PIL import Image

from ...datasets.formats.writing import UniqueStems, require_empty
from ...inference.ahead import ahead
from ...inference.cameras import live_source
from ...inference.detections import Detections
from ...inference.inputs import as_user_error, has_pages, is_video, list_files
from ...inference.predictor import Predictor
from ...inference.recording import Recording
from ...inference.thresholds import Threshold
from ...inference.video import Frame
from ...models.set_detector import SetDetector
from ...training.signals import StopRequest
from ...util.console import Progress, say, warn
from ...util.errors import Interrupted, UserError, import_extra
from ...util.files import completing
from .outputs import CountsTable, JsonList, Totals
from .prelabels import PreLabels, stem_of

JPEG_QUALITY = 90
LONGEST_JPEG_SIDE = 65_500
LONGEST_STEM = 200  # bytes, which leaves a file's name room for a number and a suffix


def gather_inputs(words: Sequence[str]) -> list[str]:
    """The files, and then the cameras and streams, which may never end."""
    live = [word for word in words if live_source(word)]
    return list_files([word for word in words if word not in live], videos=True) + live


@dataclass(frozen=True)
class Options:
    threshold: Threshold | None = None
    tile: int | None = None
    track: bool = False
    draw: bool = True
    captions: bool = True
    attention: bool = False
    dataset_format: str | None = None  # "coco" or "yolo"

    def check(self, predictor: Predictor, inputs: Sequence[str]) -> None:
        """Before any folder is made."""
        config = predictor.config
        predictor.least_scores(self.threshold)
        if predictor.tile_side(self.tile) and self.attention:
            raise UserError("--attention shows one pass over a whole image. Add --tile 0, or give it a single tile.")
        if self.attention and not isinstance(predictor.model, SetDetector):
            if predictor.model is None:
                raise UserError("--attention looks inside the model, so it needs the checkpoint, not an exported file.")
            raise UserError(f"--attention is for WB-DETR and DETR, and {config.model} has none.")
        if self.dataset_format == "yolo" and config.element != "box":
            raise UserError(f"--format yolo holds boxes only. For {config.element}s, use --format coco.")
        if self.dataset_format and self.track:
            raise UserError("--format writes a dataset for detection, which has no place for the ids of --track.")
        if (self.dataset_format or self.attention) and all(map(is_video, inputs)):
            raise _not_an_image(inputs[0])
        if self.track:
            import_extra("trackers", "track")


class PredictionJob:
    def __init__(self, predictor: Predictor, folder: Path, options: Options) -> None:
        self.predictor, self.folder, self.options = predictor, folder, options
        self.totals = Totals()
        self.failures: list[UserError] = []
        self._stems, self._stop = UniqueStems(), StopRequest()
        self._pre_labels, self._was_full = PreLabels(predictor.classes), False

    def run(self, inputs: list[str]) -> None:
        """If it is stopped, it saves what is done, leaves the folder marked as unfinished, and raises `Interrupted`."""
        photos, videos = ([each for each in inputs if is_video(each) == wanted] for wanted in (False, True))
        places = ["page"] * any(map(has_pages, photos)) + ["frame", "seconds"] * bool(videos)
        kept = zip(self.predictor.classes, self.predictor.least_scores() <= 1, strict=True)
        names = list(dict.fromkeys(category.name for category, is_kept in kept if is_kept))
        require_empty(self.folder)
        with self._stop, completing(self.folder), ExitStack() as stack:
            self._entries = stack.enter_context(JsonList(self.folder / "predictions.json"))
            self._counts = stack.enter_context(CountsTable(self.folder / "counts.csv", places, names, inputs))
            if layout := self.options.dataset_format:
                stack.callback(self._pre_labels.write, self.folder, layout, self._fail)
            self._do_photos(photos)
            for number, video in enumerate(videos, 1):
                self._do_video(video)
                if number < len(videos) or not live_source(video):  # Ctrl-C is how a camera ends.
                    self._stop_if_asked()

    def _do_photos(self, photos: list[str]) -> None:
        place_of = {photo: place for place, photo in enumerate(photos, 1)}
        with Progress("Predicting") as progress, closing(self._stream(photos)) as results:
            wanted = takewhile(lambda _: not self._stop.requested, results)
            for found, picture in ahead(self._save_picture, map(self._named, wanted)):
                self._record(found, picture)
                progress.show(place_of[str(found.source)] / len(photos))
        self._stop_if_asked()

    def _named(self, found: Detections) -> tuple[Detections, str]:
        """The part of each image's work that must happen in order, and on the model's thread."""
        stem = self._stem(stem_of(found.original))
        if self.options.attention:
            from ...inference.attention_maps import draw_attention  # matplotlib is slow to import.

            with self._failing_alone(f"the attention for {found.original}"):
                _save(draw_attention(self.predictor, found), self.folder / "attention", stem)
        return found, stem

    def _save_picture(self, named: tuple[Detections, str]) -> tuple[Detections, str | None]:
        found, stem = named
        if self.options.draw and not self.options.dataset_format:  # Copies beside a dataset would pass for its images.
            with self._failing_alone(f"the drawn copy of {found.original}"):
                return found, _save(found.draw(self.options.captions), self.folder, stem)
        return found, None

    def _do_video(self, source: str) -> None:
        if self.options.dataset_format or self.options.attention:
            self._fail(_not_an_image(source))
            return
        live = live_source(source)
        stem = self._stem(re.sub(r"\W+", "_", live.name).strip("_") if live else Path(source).stem)
        if live:
            say(f"Reading {live.name}. Ctrl-C ends it.")
        recording, drawing, copy = None, self.options.draw, f"the drawn copy of {live or source}"
        try:
            with Progress(stem) as progress, closing(self._stream([source])) as results:
                for found in results:
                    self._record(found)
                    assert isinstance(found.original, Frame) and found.seconds is not None
                    video = found.original.video
                    if drawing:
                        drawing = False  # Unless this frame is written too.
                        with self._failing_alone(copy):
                            recording = recording or Recording(self.folder / f"{stem}.mp4", video, *found.size[::-1])
                            recording.add(found.draw(self.options.captions), found.seconds)
                            drawing = True
                    progress.show(found.seconds / video.duration if video.duration else 0, f"frame {found.frame}")
                    if self._stop.requested:
                        break
        finally:
            if recording:
                with self._failing_alone(copy):
                    recording.close()

    def _stream(self, inputs: list[str]) -> Generator[Detections, None, None]:
        options = self.options
        return self.predictor.stream(inputs, options.threshold, options.tile, self._fail, track=options.track)

    def _record(self, found: Detections, picture: str | None = None) -> None:
        self._entries.append({"file": found.source} | ({"picture": picture} if picture else {}) | found.to_dict())
        if self.options.dataset_format:
            self._pre_labels.add(found)
        self.totals.add(found)
        self._warn_if_full(found)
        self._counts.append(found)

    def _warn_if_full(self, found: Detections) -> None:
        """A model finds no more objects than it has queries, so such a count is only a lower bound."""
        if len(found) == self.predictor.config.num_queries and not self._was_full:
            self._was_full = True
            warn(f"{found.original} fills all {len(found)} queries, and may hold more objects. --tile finds more.")

    def _stem(self, stem: str) -> str:
        return self._stems(
            stem.encode(errors="replace")[:LONGEST_STEM].decode(errors="ignore").replace("?", "_") + ".jpg"
        )

    def _stop_if_asked(self) -> None:
        if self._stop.requested:
            raise Interrupted

    def _fail(self, error: UserError) -> None:
        self.failures.append(UserError(str(error)))  # Without its traceback, which holds the image.
        warn(str(error))

    @contextmanager
    def _failing_alone(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(as_user_error(name, error))


def _save(picture: Image.Image, folder: Path, stem: str) -> str:
    """Returns the file's name. No file is left half written."""
    path = folder / f"{stem}.{'jpg' if max(picture.size) <= LONGEST_JPEG_SIDE else 'png'}"
    folder.mkdir(exist_ok=True)
    try:
        picture.save(path, quality=JPEG_QUALITY)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path.name


def _not_an_image(source: str) -> UserError:
    return UserError(f"--format and --attention work on images, and {live_source(source) or source} is a video.")
