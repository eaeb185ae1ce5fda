"""Scores `predict --track` on a video with tracks in MOTChallenge's format, by the scorer of the `trackers` library.

python benchmarks/track.py --weights facebook/detr-resnet-50 --classes person VIDEO GT_TXT
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import print_table
from trackers.eval import evaluate_mot_sequence

import wbdetr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("truth")
    parser.add_argument("--weights", required=True)
    parser.add_argument("--classes", help="those that the truth has")
    args = parser.parse_args()

    lines, ids = [], set()
    for frame, found in enumerate(wbdetr.load(args.weights).stream(args.video, classes=args.classes, track=True), 1):
        for each in found[found.track_ids >= 0]:
            x1, y1, x2, y2 = each.box
            lines.append(f"{frame},{each.track_id},{x1},{y1},{x2 - x1},{y2 - y1},{each.score},-1,-1,-1\n")
            ids.add(each.track_id)
    with TemporaryDirectory() as scratch:
        (tracks := Path(scratch, "tracks.txt")).write_text("".join(lines))
        result = evaluate_mot_sequence(args.truth, tracks, metrics=["CLEAR", "Identity"])
    assert result.Identity and result.CLEAR
    row = [f"{result.Identity.IDF1:.3f}", f"{result.CLEAR.MOTA:.3f}", result.CLEAR.IDSW, len(ids)]
    print_table(["IDF1", "MOTA", "id switches", "different objects"], [row])


if __name__ == "__main__":
    main()
