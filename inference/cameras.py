"""Live sources: telling a camera or a stream's address from a file, and what FFmpeg needs to open it."""

import os
import re
import ssl
import sys
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ..util.errors import UserError, import_extra

ADDRESS = re.compile(r"(https?|rtsps?|rtmps?|rtp|srt|tcp|udp)://(?:.*@)?([^?#;&=]*)", re.IGNORECASE)
# Without `file`, which a server's playlist could name.
PROTOCOLS = "http,https,httpproxy,tls,crypto,rtsp,rtsps,rtmp,rtmps,rtp,srtp,srt,tcp,udp"
SECONDS_OF_SILENCE = 15.0
# Or FFmpeg reads five seconds of frames to learn about them, before it gives the first.
QUICK_START = {"analyzeduration": "500000", "fpsprobesize": "0"}


class Live(NamedTuple):
    name: str  # Fit to print and to store: an address has lost its password and its query.
    target: int | str  # A camera's number or device, or an address.

    def __repr__(self) -> str:
        return self.name


def live_source(source: object) -> Live | None:
    """A camera is a number or a device. Text is an address or a number only if no file has that name; a Path never."""
    if isinstance(source, Integral) and not isinstance(source, bool):
        return Live(f"camera {source}", int(source))
    if not isinstance(source, str | os.PathLike):
        return None
    if os.fspath(source).startswith(("/dev/video", "/dev/v4l/")) and Path(source).is_char_device():
        return Live(os.fspath(source), os.fspath(source))
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    if address := ADDRESS.match(source):
        return Live(f"{address[1]}://{address[2]}", address[1].lower() + source[len(address[1]) :])
    return live_source(int(source)) if re.fullmatch(r"[0-9]{1,2}", source) else None


def open_live(live: Live) -> Any:
    """PyAV's container."""
    av, target = import_extra("av", "video"), live.target
    if isinstance(target, str) and ADDRESS.match(target):
        driver, options = None, {"protocol_whitelist": PROTOCOLS}
        if target.startswith("rtsp"):
            options["rtsp_flags"] = "prefer_tcp"
        if target.startswith("https"):  # FFmpeg would trust any certificate.
            authorities = ssl.get_default_verify_paths().cafile
            options |= {"tls_verify": "1"} | ({"ca_file": authorities} if authorities else {})
    elif isinstance(target, str) or sys.platform not in ("darwin", "win32"):
        target, driver, options = target if isinstance(target, str) else f"/dev/video{target}", "v4l2", {}
    elif sys.platform == "darwin":  # Its default rate, 29.97, is one that Apple's cameras refuse.
        target, driver, options = f"{target}:none", "avfoundation", {"framerate": "30"}
    else:
        cameras = [device for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
        if not 0 <= target < len(cameras):
            raise UserError(f"There is no {live.name}: this machine has {len(cameras)}, numbered from 0.")
        target, driver, options = f"video={cameras[target].name}", "dshow", {}
    options |= QUICK_START
    return av.open(target, format=driver, container_options=options, timeout=SECONDS_OF_SILENCE)
