"""Pretrained starts: DINOv2 beside LIE-T2T, and our own starter weights for `accurate` and `quick`."""
