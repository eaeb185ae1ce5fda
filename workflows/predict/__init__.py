"""`wbdetr predict`: images, video and cameras in; results and pictures, or a pre-labelled dataset, out."""
