"""From boxes to masks: SAM, adapted with LoRA."""
