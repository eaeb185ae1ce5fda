"""Video files, cameras, streams and tracking. No test reaches beyond a server of its own on the loopback address."""

import io
import signal
import socket
import threading
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from stubs import Blobs, blob_finder, counts, entries, scene, walking, write_video

from wbdetr import UserError
from wbdetr.inference import cameras
from wbdetr.inference.cameras import live_source


def lefts(folder="out"):
    return [entry["detections"][0]["box"][0] for entry in entries(folder)]


def with_b_frames(stream):
    stream.codec_context.options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.MTS", "a.mkv", "a.flv", "a.h264"])
def test_every_frame_comes_in_order_with_its_time(predict, name):
    write_video(name, walking(14), with_b_frames)
    assert predict(name) == 0
    assert lefts() == pytest.approx(range(0, 28, 2), abs=1) and [entry["frame"] for entry in entries()] == [*range(14)]
    seconds = [entry["seconds"] for entry in entries()]
    assert seconds == pytest.approx(np.arange(14) / 10) and counts()[4] == [name, "3", "0.3", "1", "0", "0"]
    with av.open("out/a.mp4") as drawn:
        assert [frame.time for frame in drawn.decode(video=0)] == pytest.approx(seconds)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_turned_and_mirrored_as_a_player_would(predict, finder, degrees, mirrored):
    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    write_video("a.mp4", walking(2), prepare)
    shown = np.rot90(walking(1)[0], degrees // 90)[:, :: -1 if mirrored else 1]
    assert predict("a.mp4") == 0
    assert entries()[0]["detections"][0]["box"] == pytest.approx(finder.predict(shown).box, abs=1)
    with av.open("out/a.mp4") as drawn:
        stream = drawn.streams.video[0]
        assert (stream.codec_context.height, stream.codec_context.width) == shown.shape[:2]
        assert stream.sample_aspect_ratio == (Fraction(3, 4) if degrees % 180 else Fraction(4, 3))


def test_a_latin_1_title_is_no_obstacle(predict):
    write_video("a.mkv", walking(3), lambda stream: stream.container.metadata.update(title="cafX crème"))
    Path("a.mkv").write_bytes(Path("a.mkv").read_bytes().replace(b"cafX", b"caf\xe9"))
    assert predict("a.mkv") == 0 and len(entries()) == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.mts"])
def test_a_cut_video_gives_its_first_half_and_is_named(predict, capsys, name):
    grain = np.random.default_rng(0).integers(50, size=(20, 64, 96, 3), dtype=np.uint8)
    frames = list(np.maximum(walking(20), grain))
    index_first = {"movflags": "faststart"} if name.endswith("mp4") else {}
    write_video(name, frames, options={"crf": "10", "g": "1", **index_first})
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 52 // 100])
    write_video("whole.mp4", walking(2))
    assert predict(name, "whole.mp4", "--no_draw") == 2
    assert f"{name} is " in (said := capsys.readouterr().err) and "cut short" in said
    assert 5 < len(entries()) - 2 < 15 and entries()[-1]["file"] == "whole.mp4"


def test_sound_that_outlasts_the_picture_is_not_taken_for_a_cut(predict):
    with av.open("a.mkv", "w") as clip:
        video, sound = clip.add_stream("libx264", rate=10, width=96, height=64), clip.add_stream("aac", rate=8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        for frame in [*map(av.VideoFrame.from_ndarray, walking(5)), None]:
            clip.mux(video.encode(frame))
        clip.mux([*sound.encode(silence), *sound.encode()])
    assert predict("a.mkv") == 0 and len(entries()) == 5


def test_the_api_takes_a_video_and_a_list_of_its_results_holds_no_frames(finder):
    write_video("a.mp4", walking(6))
    streamed, listed = list(finder.stream("a.mp4")), finder.predict(Path("a.mp4"))
    assert [(found.frame, found.seconds) for found in listed] == [(number, number / 10) for number in range(6)]
    assert all(found.original.pixels is None for found in listed)
    for number in (2, 2, 5, 0):
        assert np.array_equal(listed[number].draw(), streamed[number].draw()) and listed[number].draw().size == (96, 64)


def test_an_interrupted_video_keeps_a_copy_that_plays(predict, monkeypatch):
    write_video("a.mp4", walking(40))
    monkeypatch.setattr(
        Blobs, "blobs", lambda *args, blobs=Blobs.blobs: signal.raise_signal(signal.SIGINT) or blobs(*args)
    )
    assert predict("a.mp4") == 130
    with av.open("out/a.mp4") as drawn:
        assert 0 < len(list(drawn.decode(video=0))) == len(entries()) < 40


@pytest.fixture
def webcam():
    """Serves files, or else a series of JPEGs. In lockstep, it sends one only when the last has had its result."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            if Path(self.path[1:]).is_file():
                self.end_headers()
                self.wfile.write(Path(self.path[1:]).read_bytes())
                return
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for number, frame in enumerate(walking(8)):
                if number and state.lockstep and not state.results.acquire(timeout=10):
                    return
                Image.fromarray(frame).save(
                    file := io.BytesIO(), "JPEG", quality=95, comment=" " * 4000
                )  # A real size.
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
                self.wfile.write(head.encode() + file.getvalue() + b"\r\n")
            self.wfile.write(b"--frame--\r\n")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        state = SimpleNamespace(host=f"127.0.0.1:{server.server_port}", requests=[], lockstep=False)
        state.results = threading.Semaphore(0)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


def test_a_stream_gets_each_result_before_its_next_frame_is_sent(finder, webcam):
    webcam.lockstep, seen = True, []
    for found in finder.stream(f"http://{webcam.host}/video"):
        seen.append(found[0].box[0])
        webcam.results.release()
    assert seen == pytest.approx(range(0, 16, 2), abs=1)
    with pytest.raises(UserError, match="stream"):
        finder.predict(f"http://{webcam.host}/video")


@pytest.mark.parametrize("name", ["a.ts", "a.mkv"])
def test_a_stream_that_ends_gives_its_last_frames(finder, webcam, name):
    write_video(name, walking(14), with_b_frames)
    seconds = [found.seconds for found in finder.stream(f"http://{webcam.host}/{name}")]
    assert seconds == pytest.approx(np.arange(14) / 10)


def test_a_streams_password_is_used_and_never_shown_or_stored(predict, webcam, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused = f"rtsp://me:s3cret@127.0.0.1:{closed.getsockname()[1]}/live"
        assert predict(refused, f"http://me:s3cret@{webcam.host}/video?token=s3cret") == 2
    assert webcam.requests[0][0] == "/video?token=s3cret" and entries()[7]["file"] == f"http://{webcam.host}/video"
    said = "".join(capsys.readouterr())
    assert "Cannot read rtsp://127.0.0.1" in said and "1 of the files" in said and "s3cret" not in said
    assert not any(b"s3cret" in path.name.encode() + path.read_bytes() for path in Path("out").iterdir())
    with av.open(str(next(Path("out").glob("*.mp4")))) as drawn:
        assert len(list(drawn.decode(video=0))) == 8


def test_a_silent_stream_is_given_up(finder, monkeypatch):
    monkeypatch.setattr(cameras, "SECONDS_OF_SILENCE", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="sent nothing"):
        next(finder.stream(f"http://127.0.0.1:{silent.getsockname()[1]}/"))


def test_a_file_is_never_taken_for_an_address(predict, webcam):
    address = f"http://{webcam.host}/a.mp4"
    assert live_source(address) and live_source("0") and not live_source(Path("0")) and not live_source("2024")
    Path(address).parent.mkdir(parents=True)
    names = [address, f"tcp:{webcam.host}.mp4", "concat:a|b.mp4"]
    for name in names:
        write_video(name, walking(2))
    Image.fromarray(scene()).save("0", "PNG")
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{webcam.host}/b.ts\n#EXT-X-ENDLIST\n"
    Path("playlist.mp4").write_text(playlist)
    assert predict("0", *names, "playlist.mp4") == 2 and len(entries()) == 7 and not webcam.requests


@pytest.mark.parametrize(
    ("platform", "device"),
    [("linux", "v4l2 /dev/video1"), ("darwin", "avfoundation 1:none"), ("win32", "dshow video=b")],
)
def test_a_camera_is_read_until_ctrl_c(predict, monkeypatch, platform, device):
    def fake_open(target, *args, open=av.open, **options):
        if args:  # The drawn copy.
            return open(target, *args, **options)
        opened.append(f"{options['format']} {target}")
        return open("camera.avi")

    def interrupting(self, pixels, blobs=Blobs.blobs):
        opened.append("frame")
        if opened.count("frame") == 3:
            signal.raise_signal(signal.SIGINT)
        return blobs(self, pixels)

    write_video("camera.avi", walking(9), codec="mjpeg")
    opened, kinds = [], {"a": "video", "microphone": "audio", "b": "video"}
    devices = [SimpleNamespace(name=name, media_types=[kind]) for name, kind in kinds.items()]
    monkeypatch.setattr(av, "open", fake_open)
    monkeypatch.setattr(av, "enumerate_input_devices", lambda _: devices)
    monkeypatch.setattr(cameras, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(Blobs, "blobs", interrupting)
    assert predict("1") == 0 and opened == [device, "frame", "frame", "frame"]
    assert [entry["file"] for entry in entries()] == ["camera 1"] * 3
    assert sorted(path.name for path in Path("out").iterdir()) == ["camera_1.mp4", "counts.csv", "predictions.json"]


def passing(step):
    """A red square that once looks green and is faint for a while, a green one that comes late, and one false alarm."""
    first = (2 * step, 4, int(step == 3), 90 if 5 <= step < 9 else 255)
    return scene(first, *[(80 - 2 * step, 30, 1, 255)] * (step >= 4), *[(10, 50, 2, 255)] * (step == 7))


def test_ids_last_through_doubt_and_a_wrong_class(finder):
    results = list(finder.stream(map(passing, range(12)), track=True))
    by_row = {top: [each.track_id for found in results for each in found if each.box[1] == top] for top in (4, 30, 50)}
    assert by_row == {4: [1] * 8, 30: [None] + [2] * 7, 50: [None]}
    assert [found.to_supervision().tracker_id.tolist() for found in results[:1]] == [[1]]
    untracked = finder.predict(passing(0))
    assert not np.array_equal(results[0].draw(), untracked.draw()) and "track_id" not in untracked.to_list()[0]


def test_track_counts_different_objects_in_each_video(predict, finder, capsys):
    for name in ("a.mkv", "b.mkv"):
        write_video(name, [passing(step) for step in range(12)], codec="ffv1")
    assert predict("a.mkv", "b.mkv", "--track") == 0
    assert {row["track_id"] for entry in entries() for row in entry["detections"]} == {1, 2, None}
    table = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert table == [["class", "found", "different"], ["grün", "18", "2"], ["red", "14", "2"], ["=blue()", "2", "0"]]
    assert [found.track_id for found in finder.predict(["a.mkv", "b.mkv"], track=True) if found.frame == 0] == [1, 3]


def test_an_id_does_not_pass_to_another_class_that_comes_later(finder):
    frames = [scene((20, 20, 0, 255))] * 3 + [scene()] + [scene((22, 20, 1, 255))] * 3
    assert [each.track_id for found in finder.predict(frames, track=True) for each in found] == [1, 1, 1, None, 2, 2]


def test_unvalidated_softmax_scores_must_be_higher_to_be_tracked():
    finder, frames = blob_finder(validated=False, eos_coef=0.1), [scene((0, 0, 0, 250), (40, 0, 0, 230))]
    kept = [
        len(finder.predict(frames, **options)[0])
        for options in ({}, {"track": True}, {"track": True, "threshold": 0.7})
    ]
    assert kept == [2, 1, 2] and finder.default_threshold(track=True) == pytest.approx(0.959, abs=1e-3)
    assert blob_finder().default_threshold(track=True) == 0.5
