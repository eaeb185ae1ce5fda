"""The peer's side of the latency table: YOLO26n with random weights. `predict.py` starts it in the peer's environment.

For each size it writes an ONNX file with the peer's own exporter, unless the folder has one. Then it answers each line
"HEIGHT WIDTH CALLS" on its input with the CPU seconds of that many calls to its Python API, as a JSON list.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    folder, classes, *sizes = sys.argv[1:]
    os.chdir(folder)
    os.environ.update(YOLO_OFFLINE="True", YOLO_AUTOINSTALL="False", YOLO_CONFIG_DIR=os.getcwd())
    os.environ.update(ORT_DISABLE_TELEMETRY="1")
    answers = sys.stdout
    with open("peer.log", "w") as log, contextlib.redirect_stdout(log):
        import numpy as np
        import torch
        from ultralytics import YOLO, __version__, settings
        from ultralytics.nn.tasks import DetectionModel

        settings.update(sync=False)
        yolo = YOLO("yolo26n.yaml")
        model = DetectionModel("yolo26n.yaml", nc=int(classes), verbose=False)
        model.args, model.task, yolo.model = yolo.model.args, "detect", model
        for size in sizes:
            if not Path(f"peer_{size}.onnx").exists():
                written = yolo.export(format="onnx", imgsz=[int(side) for side in size.split("x")], device="cpu")
                Path(written).rename(f"peer_{size}.onnx")
        print(__version__, file=answers, flush=True)

        for line in sys.stdin:
            height, width, calls = map(int, line.split())
            image, seconds = np.load(f"image_{height}x{width}.npy"), []
            for _ in range(calls):
                torch.set_num_threads(1)  # The peer chooses a number of its own when it sets up.
                started = time.process_time()
                yolo.predict(image, imgsz=(height, width), device="cpu", verbose=False)
                seconds.append(time.process_time() - started)
            print(json.dumps(seconds), file=answers, flush=True)
