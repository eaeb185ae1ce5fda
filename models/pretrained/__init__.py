"""What `accurate` starts from: DINOv2 beside LIE-T2T, and our own starter weights for the rest."""
