"""The adapters and card readers that users trained with the last release open whole, and their runs resume."""

import json
import subprocess
import sys
from pathlib import Path

from helpers import ONE_THREAD, ROOT, flags, log_of, wbdetr

from wbdetr.projects.cards.pipeline import CardReader

RELEASE = "7811b75"


def test_a_released_adapter_gives_the_same_masks_and_released_runs_resume(tiny_sam, rings, cards):
    Path("release").mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", "release"], input=archive.stdout, check=True)
    common = flags(device="cpu", precision="fp32")
    predict = ["segment", "predict", str(rings / "test/images/ring5.png"), "--box", "25", "13", "80", "70", *common]
    predict += flags(adapter="sam/adapter.safetensors")
    commands = [
        ["segment", "train", *flags(data=rings, base=tiny_sam, targets="both", epochs=1, output_dir="sam"), *common],
        [*predict, "--output_dir", "then"],
        ["cards", "train", *flags(data=cards, stn="none", epochs=1, output_dir="reader"), *common],
    ]
    script = f"import runpy; main = runpy.run_path('release/main.py')['main']; assert not any(map(main, {commands}))"
    subprocess.run([sys.executable, "-c", script], env=ONE_THREAD, check=True, capture_output=True)

    assert wbdetr(*predict, output_dir="now") == 0
    assert json.loads(Path("now/masks.json").read_text()) == json.loads(Path("then/masks.json").read_text())
    assert CardReader("reader", "cpu").model.stn is None
    for command, run in (("segment", "sam"), ("cards", "reader")):
        assert wbdetr(command, "train", resume=run, epochs=2, device="cpu") == 0 and len(log_of(run)) == 2
