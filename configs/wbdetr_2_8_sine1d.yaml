# config.yaml with the paper's position read literally: one sine over the tokens in reading order.
# In our pilot it reached under half of the 2-D position's AP (docs/results.md). It has not been trained on COCO.
position_embedding: sine1d
