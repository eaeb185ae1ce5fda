"""What the Python API takes, and what its results can do."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from stubs import blob_finder, scene, walking

from wbdetr import UserError

THREE = scene((10, 10, 0, 255), (40, 20, 1, 204), (70, 40, 0, 153), (10, 45, 2, 102))  # The fourth scores 0.4.


def lefts(results):
    return [found[0].box[0] for found in results]


def test_detections_index_slice_mask_and_iterate(finder):
    found = finder.predict(THREE)
    assert finder.names == {90: "red", 3: "grün", 17: "=blue()"}
    assert [(each.name, each.label, round(each.score, 2)) for each in found] == [
        ("red", 90, 1),
        ("grün", 3, 0.8),
        ("red", 90, 0.6),
    ]
    assert found[-1].box == [70, 40, 82, 52] and found[1:].names == found[found.scores < 0.9].names == ["grün", "red"]
    for reds in ("RED", [0, 2], [True, False, True], found.labels == 90, np.array([0, 2]), slice(None, None, 2)):
        assert found[reds].to_list() == [found.to_list()[0], found.to_list()[2]]
    assert found[::-1][0].box == found[torch.tensor(2)].box == found[2].box
    assert not found[[]] and found[:0].boxes.shape == (0, 4) and not found[:0]["red"]
    with pytest.raises(IndexError):
        found[3]
    with pytest.raises(TypeError, match="index by its name"):
        found[found.names == "red"]
    assert not hasattr(found, "box")


def test_detections_count_crop_and_convert(finder):
    found = finder.predict(THREE)
    assert list(found.counts().items()) == [("red", 2), ("grün", 1)]
    assert np.array_equal(found.crops()[1], THREE[20:32, 40:52])
    assert [crop.size for crop in found.crops(margin=1)] == [(34, 34), (36, 36), (36, 36)]
    table = found.to_pandas()
    assert table.columns.tolist() == ["name", "label", "score", "x1", "y1", "x2", "y2"] == list(found[:0].to_table())
    assert table.groupby("name")["x1"].sum().to_dict() == {"red": 80, "grün": 40}
    theirs = found.to_supervision()
    assert theirs.area.tolist() == [144] * 3 and theirs[theirs.class_id == 3]["class_name"].tolist() == ["grün"]
    assert found[:0].to_supervision().is_empty() and found[:0].crops() == []


def test_detections_print_briefly_and_show_in_a_notebook(finder):
    many = finder.predict(scene(*((x, y, 0, 255) for x in range(0, 90, 14) for y in range(0, 50, 14))))
    lines = repr(many).splitlines()
    assert len(lines) == 7 and "28 red" in lines[0] and lines[-1].strip() == "and 23 more"
    assert np.array_equal(Image.open(io.BytesIO(many._repr_png_())), many.draw())


def test_each_class_may_have_its_own_threshold(finder):
    assert finder.predict(THREE, {"red": 0.9, 17: 0.3}).names == ["red", "grün", "=blue()"]
    finder.threshold = {"grün": 0.9}
    assert finder.predict(THREE).names == ["red", "red"]
    for bad, said in (({"rde": 0.5}, "Did you mean red"), ({"red": 50}, "between 0 and 1"), ("high", "between")):
        with pytest.raises(UserError, match=said):
            finder.stream([THREE], bad)


@pytest.mark.parametrize("classes", ["grün, =blue()", ["GRÜN", "=blue()"], ("grün", 17), [3, 17], "3,17"], ids=str)
def test_classes_filter(finder, classes):
    assert blob_finder(classes=classes).predict(THREE, 0).labels.tolist() == [3, 17]
    assert finder.predict(THREE, 0, classes=classes).labels.tolist() == [3, 17]


def test_an_unknown_class_or_argument_is_an_error(finder):
    with pytest.raises(UserError, match="Did you mean red"):
        blob_finder(classes="reed")
    for name, said in (("conf", "threshold"), ("imgsz", "image_size.*wbdetr.load"), ("source", "images")):
        for call in (finder.predict, finder.stream):
            with pytest.raises(UserError, match=f"Did you mean {said}"):
                call(**{name: 1})


def refilled(kind, frames):
    """A camera loop that has one array, tensor, PIL image or file."""
    array, picture = np.empty_like(frames[0]), Image.fromarray(frames[0]).copy()
    for frame in frames:
        array[:] = frame
        picture.paste(Image.fromarray(frame))
        picture.save("frame.bmp")
        yield {"array": array, "tensor": torch.from_numpy(array).permute(2, 0, 1), "PIL": picture, "file": "frame.bmp"}[
            kind
        ]


@pytest.mark.parametrize("kind", ["array", "tensor", "PIL", "file"])
def test_a_refilled_buffer_gives_each_frame_its_own_result_and_picture(finder, kind):
    frames = walking(8)
    assert lefts(finder.predict(refilled(kind, frames))) == list(range(0, 16, 2))
    for results in (list(finder.stream(refilled(kind, frames))), [finder.predict(x) for x in refilled(kind, frames)]):
        assert lefts(results) == list(range(0, 16, 2))
        assert np.array_equal(results[0].draw(), finder.predict(frames[0]).draw())


def test_a_listed_file_is_drawn_from_anywhere_but_never_once_it_has_changed(finder):
    Image.fromarray(THREE).save("a.png")
    (found,) = finder.predict(["a.png"])
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    assert found.source == "a.png" and np.array_equal(found.draw(), finder.predict(THREE).draw())
    Image.fromarray(scene()).save("../a.png")
    with pytest.raises(UserError, match="has changed"):
        found.draw()


def test_an_iterator_gets_each_result_before_its_next_frame_is_read(finder):
    taken = []
    for number, _ in enumerate(finder.stream(taken.append(frame) or frame for frame in walking(6)), 1):
        assert len(taken) == number


def test_a_stream_gives_all_results_before_the_input_that_fails(finder):
    results, failures = [], []
    with pytest.raises(UserError, match=r"nowhere\.jpg"):
        results.extend(finder.stream([*walking(3), "nowhere.jpg", THREE]))
    assert len(results) == 3
    assert len(list(finder.stream([THREE, "nowhere.jpg", None, THREE], on_error=failures.append))) == len(failures) == 2


def test_the_api_takes_folders_and_pages(finder):
    Path("in").mkdir()
    first, *rest = map(Image.fromarray, walking(4))
    first.save("in/10.png")
    assert len(finder.predict("in")) == 1 and finder.predict("in")[0].source == os.path.join("in", "10.png")
    first.save("in/9.tif", save_all=True, append_images=rest)
    results = finder.predict(Path("in"))
    assert lefts(results) == lefts(finder.stream("in")) == [0, 2, 4, 6, 0]
    assert [found.page for found in results] == [0, 1, 2, 3, None] and len(finder.predict("in/9.tif")) == 4
    assert np.array_equal(results[2].original.picture(), rest[1])


@pytest.mark.parametrize(
    "deepen",
    [
        lambda x: x.astype(np.uint16) * 4,
        lambda x: x.astype(np.uint16) * 16,
        lambda x: x.astype(np.int32) * 3000,
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) + 30_000,
        lambda x: x / 250,
        lambda x: torch.from_numpy(x / 250 - 0.01).permute(2, 0, 1).half(),
    ],
)
def test_deep_arrays_show_their_picture(finder, deepen):
    assert finder.predict(deepen(THREE)).boxes.tolist() == finder.predict(THREE).boxes.tolist()
