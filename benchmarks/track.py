"""Scores tracking on a video with tracks in MOTChallenge's format, by the scorer of the `trackers` library.

python benchmarks/track.py --weights facebook/detr-resnet-50 --classes person VIDEO GT_TXT
"""

import argparse

import numpy as np
from harness import print_table
from trackers.eval import compute_identity_metrics

import wbdetr
from wbdetr.datasets.geometry import iou_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video")
    parser.add_argument("truth")
    parser.add_argument("--weights", required=True)
    parser.add_argument("--classes", help="those that the truth has")
    parser.add_argument("--threshold", type=float)
    args = parser.parse_args()

    truth = np.loadtxt(args.truth, delimiter=",", usecols=range(7))  # Frame from 1, id, xywh, and whether it counts.
    truth[:, 4:6] += truth[:, 2:4]
    true_ids, our_ids, overlaps = [], [], []
    results = wbdetr.load(args.weights).stream(args.video, args.threshold, classes=args.classes, track=True)
    for frame, found in enumerate(results, 1):
        rows, followed = truth[(truth[:, 0] == frame) & (truth[:, 6] > 0)], found[found.track_ids >= 0]
        true_ids.append(rows[:, 1].astype(int))
        our_ids.append(followed.track_ids.numpy())
        overlaps.append(iou_table(rows[:, 2:6], followed.boxes.numpy()))
    scores = compute_identity_metrics(true_ids, our_ids, overlaps)
    different = [len(np.unique(np.concatenate(ids))) for ids in (our_ids, true_ids)]
    row = [*(f"{scores[name]:.3f}" for name in ("IDF1", "IDP", "IDR")), *different]
    print_table(["IDF1", "IDP", "IDR", "different objects", "labelled"], [row])


if __name__ == "__main__":
    main()
