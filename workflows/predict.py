"""`wbdetr predict`: files, folders and video in; pictures and predictions.json, or a pre-labelled dataset, out."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..datasets import images
from ..datasets.formats.checking import tabulate
from ..datasets.formats.draft import Draft
from ..datasets.formats.listing import image_files, suffix_of
from ..datasets.formats.writing import UniqueStems, require_empty, write_coco, write_yolo
from ..datasets.scoring.evaluator import as_keypoints
from ..inference import video
from ..inference.predictor import Detections, Predictor, ahead
from ..models.set_detector import SetDetector
from ..util.console import Progress, warn
from ..util.errors import UserError
from ..util.files import replacing

JPEG_QUALITY = 90


def gather_files(paths: Sequence[str]) -> list[str]:
    return image_files(*paths, suffixes=images.SUFFIXES | video.SUFFIXES)


@dataclass
class PredictionJob:
    predictor: Predictor
    folder: Path
    threshold: float | None = None
    tile: int | None = None
    draw: bool = True
    attention: bool = False
    dataset_format: str | None = None  # "coco" or "yolo"
    failures: int = 0
    pictures: int = 0
    detections: int = 0
    _stems: UniqueStems = field(default_factory=UniqueStems)
    _draft: Draft = field(default_factory=Draft)

    def run(self, files: list[str]) -> None:
        videos = [file for file in files if suffix_of(file) in video.SUFFIXES]
        if videos and (self.dataset_format or self.attention):
            raise UserError(f"--format and --attention work on images, and {videos[0]} is a video.")
        if self.attention and (self.predictor.config.tile if self.tile is None else self.tile):
            raise UserError("--attention shows one pass over a whole image. Add --tile 0, or give it a single tile.")
        config = self.predictor.config
        if self.attention and not isinstance(self.predictor.model, SetDetector):
            raise UserError(f"--attention is for WB-DETR and DETR, and {config.model} has none.")
        if self.dataset_format == "yolo" and config.element != "box":
            raise UserError(f"--format yolo holds boxes only. For {config.element}s, use --format coco.")
        require_empty(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._draft.classes = self.predictor.classes
        with replacing(self.folder / "predictions.json") as file:
            entries = self._entries([each for each in files if suffix_of(each) not in video.SUFFIXES], videos)
            file.write(b"[")
            for entry in entries:
                file.write((",\n" if self.pictures else "\n").encode() + json.dumps(entry).encode())
                self.pictures += 1
                self.detections += len(entry["detections"])
            file.write(b"\n]\n")
        if self.dataset_format and self.pictures:
            keypoints = len(next(iter(self._draft.keypoints.values()), ())) // 3
            table, _ = tabulate(self._draft, self._draft.sizes(), keypoints)
            if self.dataset_format == "coco":
                write_coco({"train": table}, self.folder, keep_ids=False, model_labelled=True)
            else:
                write_yolo(table, self.folder)

    def _fail(self, error: UserError) -> None:
        self.failures += 1
        warn(str(error))

    def _entries(self, photos: list[str], videos: list[str]) -> Iterator[dict[str, Any]]:
        with Progress("Predicting") as progress:
            found = self.predictor.stream(photos, self.threshold, self.tile, on_error=self._fail)
            for number, entry in enumerate(ahead(self._save_picture, self._named(found)), 1):
                progress.show((number + self.failures) / len(photos))
                yield entry
        for path in videos:
            try:
                yield from self._video_entries(path)
            except UserError as error:
                self._fail(error)
            except OSError as error:
                self._fail(UserError(f"Cannot process the video {path}: {error.strerror}."))

    def _named(self, results: Iterable[Detections]) -> Iterator[tuple[Detections, str]]:
        """The part of each image's work that must happen in order, and on the model's thread."""
        label_of = {category.id: label for label, category in enumerate(self.predictor.classes)}
        for found in results:
            stem = self._stems(str(found.source))
            if self.attention:
                from ..inference.attention_maps import draw_attention  # matplotlib is slow to import.

                (self.folder / "attention").mkdir(exist_ok=True)
                draw_attention(self.predictor, found).save(
                    self.folder / "attention" / f"{stem}.jpg", quality=JPEG_QUALITY
                )
            if self.dataset_format:
                image = self._draft.add_image(str(found.source), "train", found.size)
                for number, (box, category) in enumerate(zip(found.boxes.tolist(), found.labels.tolist(), strict=True)):
                    added = self._draft.add_object(image, label_of[category], box)
                    if found.points is not None:
                        self._draft.keypoints[added] = as_keypoints(found.points[number].tolist())["keypoints"]
            yield found, stem

    def _save_picture(self, named: tuple[Detections, str]) -> dict[str, Any]:
        found, stem = named
        if not self.draw or self.dataset_format:  # Drawn copies beside a dataset would be taken for its images.
            return _entry(str(found.source), found)
        found.draw().save(self.folder / f"{stem}.jpg", quality=JPEG_QUALITY)
        return _entry(str(found.source), found, picture=f"{stem}.jpg")

    def _video_entries(self, path: str) -> Iterator[dict[str, Any]]:
        copy = self.folder / f"{self._stems(path)}.mp4" if self.draw else None
        with video.Video(Path(path), copy) as clip, Progress(Path(path).name) as progress:
            for frame, found in enumerate(self.predictor.stream(clip.frames(), self.threshold, self.tile)):
                seconds = clip.finish_frame(found.draw() if self.draw else None)
                progress.show(frame / clip.length if clip.length else 0, f"frame {frame}")
                yield _entry(path, found, frame=frame, seconds=round(seconds, 4))


def _entry(file: str, found: Detections, **more: Any) -> dict[str, Any]:
    return {"file": file, **more, "width": found.size[1], "height": found.size[0], "detections": found.to_list()}
